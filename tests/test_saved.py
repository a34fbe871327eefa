"""Models and perturbations on disk."""

import json
import logging
import signal
import warnings
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from fbua_jax import InputError, models, perturbations
from fbua_jax.core.checkpoints import save_tree
from fbua_jax.core.compile_cache import keep_compiled_programs
from fbua_jax.core.files import files_under, write_file
from fbua_jax.perturbations import Perturbation
from fbua_jax.settings import Preprocessing

FORMAT_1 = Path(__file__).parent / "format1"


@pytest.fixture(scope="module")
def tiny():
    return models.load(FORMAT_1 / "model", frozen=False, allow=["toys:Tiny"])


def test_files_of_format_1_open_and_are_written_again_as_they_were(tiny, tmp_path):
    delta, meta = perturbations.load(FORMAT_1 / "delta.npz")
    images = np.linspace(0.1, 0.9, 288, dtype=np.float32).reshape(2, 12, 12, 1) + delta
    released = [[2.6988688, 3.0152485, 1.5773196], [10.410401, 11.5919285, 6.365089]]
    logits = jax.jit(lambda model: model(images).logits)(models.freeze(tiny))
    np.testing.assert_allclose(logits, released, rtol=1e-5)
    models.save(tiny, tmp_path, {"data": "toy", "seed": 0})
    assert (tmp_path / "model.json").read_text() == (FORMAT_1 / "model/model.json").read_text()
    described = {**meta, "preprocessing": tiny.apply.preprocessing.saved()}
    perturbations.save(Perturbation(delta, described), tmp_path / "again.npz")
    assert perturbations.load(tmp_path / "again.npz").meta == meta


@pytest.mark.parametrize(
    "described", [Preprocessing((8, 12)), Preprocessing(8, channels=2), Preprocessing(resize=8)]
)
def test_what_format_1_cannot_say_is_saved_in_format_2(described, tmp_path):
    network = models.build("toys:Flat", 2, described.size, described)
    weights = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), network.shapes())
    models.save(network.bind(weights, ("a", "b")), tmp_path)
    assert json.loads((tmp_path / "model.json").read_text())["format"] == 2
    assert models.load(tmp_path, frozen=False, allow=["toys:Flat"]).apply == network
    delta = np.random.default_rng(0).random(described.shape, np.float32)
    perturbations.save(Perturbation(delta, {"preprocessing": described.saved()}), tmp_path / "d")
    loaded = perturbations.load(tmp_path / "d")
    assert loaded.meta["format"] == 2 and np.array_equal(loaded.delta, delta)


def test_a_bare_delta_may_have_its_channels_first_if_that_is_clear(tmp_path):
    def loaded(delta):
        np.savez(tmp_path / "bare.npz", delta=delta)
        return perturbations.load(tmp_path / "bare.npz").delta

    delta = np.random.default_rng(0).random((20, 30, 2), np.float32)
    for layout in delta, delta[None], delta.transpose(2, 0, 1), delta.transpose(2, 0, 1)[None]:
        np.testing.assert_array_equal(loaded(layout), delta)
    np.testing.assert_array_equal(loaded(delta[..., 0]), delta[..., :1])
    with pytest.raises(InputError, match="first or last"):
        loaded(np.zeros((1, 3, 8, 8)))


def test_a_saved_model_does_not_say_where_it_was_made(tiny, tmp_path):
    models.save(tiny, tmp_path / "secret")
    assert not [file for file in files_under(tmp_path) if b"secret" in file.read_bytes()]


def test_a_full_disk_gives_one_message_and_leaves_nothing(tmp_path, caplog):
    resource = pytest.importorskip("resource")
    limits, noise = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        np.random.default_rng(0).random(2**19),
    )
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**21, limits[1]))
    try:
        with pytest.raises(OSError, match=r"Cannot write .*weights: File too large. Free some"):
            save_tree(tmp_path / "weights", {"noise": noise})
        with pytest.raises(OSError, match=r"Cannot write .*plain: File too large. Free some"):
            write_file(tmp_path / "plain", noise.tobytes())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert not list(tmp_path.iterdir())


def test_a_compile_cache_that_failed_is_silent_and_is_mended(tmp_path, monkeypatch):
    for name in "whole-cache", "whole-atime", "cut-cache":
        (tmp_path / name).touch()
    chosen = {"jax_compilation_cache_dir": None}
    monkeypatch.setattr(jax, "config", SimpleNamespace(values=chosen, update=chosen.__setitem__))
    with warnings.catch_warnings(record=True, action="always") as shown:
        keep_compiled_programs(tmp_path)
        warnings.warn("Error writing persistent compilation cache entry for 'f'", stacklevel=1)
    assert not shown and chosen["jax_compilation_cache_dir"] == str(tmp_path)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["whole-atime", "whole-cache"]


def test_saved_model_comes_back_whole(tiny, tmp_path):
    folder = tmp_path / "mon modèle"
    models.save(tiny, folder)
    loaded = models.load(folder, frozen=False, allow=["toys:Tiny"])
    assert (loaded.apply, loaded.classes) == (tiny.apply, tiny.classes)
    jax.tree.map(np.testing.assert_array_equal, loaded.variables, tiny.variables)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 4}, "Upgrade"),
        ({"classes": ["a", "b"]}, "another architecture"),
        ({"architecture": "os:abort"}, "--allow os:abort"),
        ({"preprocessing": 3}, "damaged"),
    ],
)
def test_a_model_that_cannot_be_trusted_is_refused(tiny, tmp_path, change, message):
    models.save(tiny, tmp_path)
    card = tmp_path / "model.json"
    card.write_text(json.dumps(json.loads(card.read_text()) | change))
    with pytest.raises(InputError, match=message):
        models.load(tmp_path, allow=["toys:Tiny"])
