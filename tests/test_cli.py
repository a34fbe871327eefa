import shutil
import subprocess
import sys

import numpy as np
import pytest
from toys import CLASSES, CROP, results

from fbua_jax import data, models, perturbations, simulate
from fbua_jax.cli import main

pytestmark = pytest.mark.optimised


@pytest.fixture(scope="module")
def training(chips_folder):
    return ["train", "--data", str(chips_folder), "--model", "toys:Flat", "--crop", str(CROP)]


@pytest.fixture(scope="module")
def model_folder(training, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    main([*training, "--out", str(folder)])
    return folder


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["transfer", "--eps", "16"], "16/255"),
        (["transfer", "--mstar", "nowhere"], "nowhere"),
        (["transfer", "--mstar", ""], "empty"),
        (["transfer", "--attack", "df-uap"], "df_uap"),
        (["transfer", "--attack", "no.such:thing"], "Cannot load"),
        (["transfer", "--attack", "toys:CROP"], "must be a function"),
        (["transfer", "--victims", "lenet"], "aconvnet"),
        (["transfer", "--perturbation", "gone.npz"], "gone.npz"),
        (["transfer", "--seeds", "-1"], "seed"),
        (["transfer", "--steps", "0"], "--steps"),
        (["transfer", "--processes", "2"], "--coordinator"),
        (
            ["train", "--data", "sim", "--model", "aconvnet", "--epochs", "0", "--out", "m"],
            "--epochs",
        ),
        (["train", "--data", "sim", "--model", "aconvnet", "--mean", "40", "--out", "m"], "--mean"),
        (["craft", "--out", "uap.png"], ".npz"),
        (["craft", "--out", "uap.npz", "--model", "nowhere"], "not a model"),
        (["craft", "--out", "uap.npz", "--target", "boat"], "tank_a"),
    ],
)
def test_a_mistake_gets_one_message_before_any_work(
    fbua, arguments, message, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    status, shown, errors = fbua(*arguments)
    assert (status, shown, errors.count("\n")) == (2, "", 1)
    assert message in errors and not list(tmp_path.iterdir())


def test_an_unreadable_chip_is_named(fbua, chips_folder, tmp_path):
    folder = shutil.copytree(chips_folder, tmp_path / "chips")
    broken = next(folder.glob("test/*/*.png"))
    broken.write_bytes(broken.read_bytes()[:60])
    status, _, errors = fbua(
        "transfer", "--mstar", folder, "--crop", CROP, "--out", tmp_path / "out"
    )
    assert status == 2 and broken.name in errors and errors.count("\n") == 1


def test_help_and_data_need_no_jax_and_importing_changes_no_setting(chips_folder):
    program = f"""
import os, sys
from fbua_jax.cli import main
main(["data", {str(chips_folder)!r}, "--crop", "16"])
assert "jax" not in sys.modules
import jax
before = dict(os.environ), dict(jax.config.values)
from fbua_jax import *
assert before[0] == os.environ and before[1].items() <= jax.config.values.items()
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).stderr == b""


def test_train_writes_a_model_and_its_accuracy(model_folder, chips_folder):
    model = models.load(model_folder, allow=["toys:Flat"])
    test = data.read(chips_folder, crop=CROP).split("test")
    accuracy = np.mean(np.argmax(model(test.images).logits, 1) == test.labels)
    assert model.classes == CLASSES and accuracy > 0.9
    assert float(results(model_folder)[0]["value"]) == pytest.approx(float(accuracy), abs=1e-6)


def test_other_settings_replace_the_model_and_lose_nothing(fbua, training, model_folder, tmp_path):
    folder = shutil.copytree(model_folder, tmp_path / "model")
    (folder / "notes.txt").write_text("mine")
    assert fbua(*training, "--epochs", 1, "--brightness", "--validation", "--out", folder)[0] == 0
    assert models.read_card(folder).training["epochs"] == 1
    assert len(list(folder.glob("weights-*"))) == 1 and (folder / "notes.txt").exists()
    assert (results(folder)[0]["defence"], results(folder)[0]["n"]) == ("brightness", "42")

    def receipts():
        return {file: file.stat().st_mtime_ns for file in folder.glob(".store/train/*/job.json")}

    trained = receipts()
    assert fbua(*training, "--out", folder)[0] == 0
    assert models.read_card(folder) == models.read_card(model_folder)
    assert len(trained) == 2 and receipts() == trained


def test_a_users_results_file_is_not_replaced(fbua, training, tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    assert fbua(*training, "--out", tmp_path)[0] == 2
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_the_rate_that_craft_prints_holds_for_its_file(fbua, model_folder, chips_folder, tmp_path):
    status, shown, _ = fbua(
        *["craft", "--model", model_folder, model_folder, "--allow", "toys:Flat"],
        *[
            "--data",
            chips_folder,
            "--target",
            "=1+1",
            "--eps",
            "32/255",
            "--out",
            tmp_path / "u.npz",
        ],
    )
    delta, meta = perturbations.load(tmp_path / "u.npz")
    assert (status, meta["attack"], meta["eps"]) == (0, "targeted", 32 / 255)
    assert delta.shape == (CROP, CROP, 1) and np.abs(delta).max() <= np.float32(32 / 255)
    model = models.load(model_folder, allow=["toys:Flat"])
    test = data.read(chips_folder, crop=CROP).split("test")
    test = test.take((np.argmax(model(test.images).logits, 1) == test.labels) & (test.labels != 1))
    landed = np.mean(np.argmax(model((test.images + delta).clip(0, 1)).logits, 1) == 1)
    assert f"success, target =1+1: {landed:.1%} of {len(test)} held-out chips" in shown


def test_simulated_folders_are_the_chips_that_sim_names(fbua, model_folder, tmp_path):
    assert fbua("simulate", "--out", tmp_path, "--seed", 3)[0] == 0
    written = data.read(tmp_path, crop=128).split("test")
    made = simulate.simulate(3, 15)
    assert sorted(np.uint8(written.images * 255 + 0.5).sum((1, 2, 3))) == sorted(
        made.images.sum((1, 2))
    )
    assert (tmp_path / "contact_sheet.png").exists()
    # A model of other classes can still be attacked on simulated chips.
    crafting = "--model", model_folder, "--allow", "toys:Flat", "--steps", 2
    assert fbua("craft", *crafting, "--out", tmp_path / "u.npz")[0] == 0
    assert perturbations.load(tmp_path / "u.npz").meta["data"] == "sim:0"
