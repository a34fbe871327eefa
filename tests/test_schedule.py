"""How jobs share accelerators, for which CPU devices stand in."""

import threading

import jax
import numpy as np
import pytest
from linear_toys import MODEL, TEST

from fbua_jax import Batch, Threat, attacks, models
from fbua_jax.attacks.crafting import craft
from fbua_jax.core.devices import mesh, spread, total, using
from fbua_jax.data import Chips
from fbua_jax.jobs import keys
from fbua_jax.jobs.runner import run_jobs
from fbua_jax.jobs.schedule import schedule, worth_sharing
from fbua_jax.jobs.store import Job, Store
from fbua_jax.models.cost import multiply_adds
from fbua_jax.settings import Crafting

NETWORK = models.build("aconvnet", 10, 88)


@pytest.fixture
def on_gpus(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")


def job(work, widest=None, make=None, name="", **fields):
    return Job("craft", name, {"name": name}, make, passes={NETWORK: work}, widest=widest, **fields)


def test_multiply_adds_are_those_of_the_layers():
    layers = (84, 5, 1, 16), (38, 5, 16, 32), (14, 6, 32, 64), (3, 5, 64, 128), (1, 3, 128, 10)
    assert multiply_adds(NETWORK) == sum((side * k) ** 2 * c * f for side, k, c, f in layers)


@pytest.mark.parametrize(
    ("jobs", "widths", "duration"),
    [
        ([job(1) for _ in range(16)], [1] * 16, 2),
        ([job(8)], [8], 1),
        ([job(8, widest=2)], [2], 4),
        ([*[job(1) for _ in range(4)], job(4)], [4, 1, 1, 1, 1], 1),
        ([job(1, calls_back=True) for _ in range(3)], [1, 1, 1], 3),
    ],
)
def test_a_job_gets_several_gpus_only_if_they_would_be_idle(on_gpus, jobs, widths, duration):
    planned = schedule(jobs, 8)
    assert list(planned.widths.values()) == widths
    assert planned.duration == duration * multiply_adds(NETWORK)


def test_a_small_batch_is_not_shared_out():
    assert [worth_sharing(32, size) for size in (88, 224, 416)] == [1, 2, 9]


def test_jobs_run_side_by_side_each_on_its_own_device(on_gpus, tmp_path):
    both, used = threading.Barrier(2, timeout=30), []

    def make(folder, progress):
        both.wait()
        used.append(list(mesh().devices))

    run_jobs([job(1, make=make, name=name) for name in "ab"], Store(tmp_path))
    assert sorted(used, key=str) == [[device] for device in jax.devices()]


def test_a_failure_stops_the_jobs_that_wait(on_gpus, tmp_path):
    started = []

    def make(folder, progress):
        started.append(folder)
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        run_jobs([job(1, make=make, name=name) for name in "abcdef"], Store(tmp_path))
    assert len(started) <= 2


def test_each_device_is_sent_only_its_own_rows(monkeypatch):
    sent, put = [], jax.device_put
    monkeypatch.setattr(jax, "device_put", lambda *given: sent.append(put(*given)) or sent[-1])
    summed = spread(lambda batch, axis_name: total(batch.images.sum(), axis_name))
    assert summed(Batch(np.arange(6.0), None)) == 15
    assert [shard.data.tolist() for shard in sent[0].addressable_shards] == [[0, 1, 2], [3, 4, 5]]
    with using(jax.devices()[1:]):
        assert summed(Batch(np.arange(6.0), None)).devices() == {jax.devices()[1]}


@pytest.mark.parametrize("name", ["df_uap", "deepfool_uap"])
def test_steps_that_run_together_give_the_same_perturbation(name):
    images, labels = TEST
    chips = Chips(images, labels, tuple(map(str, range(len(labels)))), ("0", "1"))
    arguments = attacks.named(name, Threat()), MODEL, chips, Threat(), Crafting(steps=11, batch=4)
    alone, together = (craft(*arguments, together=count) for count in (1, 4))
    np.testing.assert_allclose(together.delta, alone.delta, atol=1e-6)
    assert together[1:] == alone[1:] and alone.moved


def test_the_backend_is_in_the_key(monkeypatch):
    here = keys.key({}, (), [])
    monkeypatch.setattr(jax, "default_backend", lambda: "another")
    assert keys.key({}, (), []) != here
