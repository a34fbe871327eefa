import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fbua_jax import InputError, perturbations
from fbua_jax.jobs import outputs
from fbua_jax.jobs.store import SCRATCH, Job, Store, saving
from fbua_jax.perturbations import Perturbation


def counting(calls, value, *needs):
    def compute(progress):
        calls.append(value)
        return {"value": value}

    return Job("test", "", {"value": value}, saving(compute), needs=needs)


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(3, 5)), max_size=8))
def test_a_job_runs_once_for_each_setting_and_input(tmp_path_factory, chains):
    root, calls = tmp_path_factory.mktemp("store"), []
    for first, second in chains:
        job = counting(calls, second, counting(calls, first))
        assert Store(root).arrays(job)["value"] == second
    assert len(calls) == len(set(chains)) + len({first for first, _ in chains})


def test_a_failed_job_leaves_only_its_scratch(tmp_path):
    def fill_the_disk(folder, progress):
        (folder / "half").write_text("x")
        (folder / SCRATCH / "epoch").write_text("3")
        raise OSError("No space left on device")

    def finish(folder, progress):
        (folder / "whole").write_text((folder / SCRATCH / "epoch").read_text())

    with pytest.raises(OSError):
        Store(tmp_path).run(Job("test", "", {}, fill_the_disk))
    folder = Store(tmp_path).run(Job("test", "", {}, finish))
    assert sorted(file.name for file in folder.iterdir()) == ["job.json", "whole"]
    assert (folder / "whole").read_text() == "3"


def test_two_runs_at_once_do_a_job_once(tmp_path):
    calls, start = [], threading.Barrier(2)

    def run(_):
        start.wait()
        return Store(tmp_path).run(Job("test", "", {}, lambda *_: calls.append(time.sleep(0.2))))

    with ThreadPoolExecutor(2) as pool:
        assert len(set(pool.map(run, range(2)))) == len(calls) == 1


def test_outputs_never_replace_or_remove_a_users_file(tmp_path):
    outputs.publish(tmp_path, {"figures/old.pdf": "old", "results.csv": "1"})
    (tmp_path / "figures/mine.pdf").write_text("mine")
    outputs.publish(tmp_path, {"results.csv": "2"}, sweep=("figures/",))
    assert [file.name for file in (tmp_path / "figures").iterdir()] == ["mine.pdf"]
    with pytest.raises(InputError, match=r"mine\.pdf was not written by fbua"):
        outputs.publish(tmp_path, {"results.csv": "3", "figures/mine.pdf": ""})
    assert (tmp_path / "results.csv").read_text() == "2"


def test_perturbations_are_saved_without_loss(tmp_path):
    delta = np.random.default_rng(0).uniform(-0.1, 0.1, (5, 5, 1)).astype(np.float32)
    perturbations.save(Perturbation(delta, {"seed": 3}), tmp_path / "é a.npz")
    with np.load(tmp_path / "é a.npz", allow_pickle=False) as file:
        assert (file["delta"] == delta).all()
        assert json.loads(str(file["meta"])) == {"format": 1, "seed": 3}


@pytest.mark.parametrize("shape", [(5, 5), (5, 5, 1), (1, 1, 5, 5)])
def test_a_bare_delta_is_accepted(tmp_path, shape):
    np.savez_compressed(tmp_path / "bare.npz", delta=np.arange(25.0).reshape(shape) / 64)
    delta, meta = perturbations.load(tmp_path / "bare.npz")
    assert (delta.shape, delta.dtype, delta[1, 2, 0], meta) == ((5, 5, 1), np.float32, 7 / 64, {})


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"delta": np.full((4, 4), 16.0)}, "Divide grey levels"),
        ({"delta": np.full((4, 4), np.nan)}, "NaN"),
        ({"delta": np.zeros((4, 4, 3, 2))}, "shape"),
        ({"delta": np.array([{}])}, "no pickles"),
        ({"noise": np.zeros((4, 4))}, "named delta"),
        ({"delta": np.zeros((4, 4)), "meta": '{"format": 3}'}, "Upgrade"),
        ({"delta": np.zeros((2000, 2000))}, "larger than"),
    ],
)
def test_bad_perturbation_files_are_named(tmp_path, arrays, message):
    np.savez_compressed(tmp_path / "bad.npz", **arrays)
    with pytest.raises(InputError, match=rf"bad\.npz.*{message}"):
        perturbations.load(tmp_path / "bad.npz")
