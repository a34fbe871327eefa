"""The whole study through the command line, on toy models and chips."""

import json
import re
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import toys
from scipy.stats import binomtest
from toys import CLASSES, CROP, overriding, results

from fbua_jax import attacks, data, models, perturbations
from fbua_jax.cli import main
from fbua_jax.presets import PRESETS
from fbua_jax.studies.transfer import published

EPS = 16 / 255


@pytest.fixture(scope="module")
def study(chips_folder, other_folder):
    return [
        *["transfer", "--mstar", chips_folder, "--substitute-data", other_folder, "--crop", CROP],
        *["--victims", "toys:Tiny", "toys:Flat", "--substitutes", "toys:Flat"],
        *["--attack", "df_uap", "cosine_uap", "--seeds", 0, 1, "--steps", 10],
    ]


@pytest.fixture(scope="module")
def out(study, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run") / "mes résultats"
    main([*map(str, study), "--out", str(folder)])
    return folder


@pytest.fixture
def again(fbua, study, out, tmp_path):
    """Run the transfer table with changes, on the finished store, into tmp_path."""
    shared = "--store", out / "store", "--out", tmp_path, "--study", "transfer"
    return lambda *changes: fbua(*overriding(*study, *shared, *changes))


def stored_model(out, architecture, dataset):
    for folder in (out / "store/train").glob("*/"):
        card = models.read_card(folder)
        if (card.architecture, card.training["data"]) == (architecture, dataset):
            return folder


def test_figures_equal_a_direct_loop_over_the_saved_files(out, chips_folder):
    test = data.read(chips_folder, crop=CROP).split("test")
    victims = {
        name: models.load(stored_model(out, name, "measured"), allow=[name])
        for name in ("toys:Tiny", "toys:Flat")
    }
    right = {
        n: np.array(m(test.images).logits).argmax(1) == test.labels for n, m in victims.items()
    }
    kept = test.take(np.all(list(right.values()), 0))
    assert (out / "subset.txt").read_text("utf-8").split("\n")[:-1] == list(kept.ids)
    file = out / "perturbations/df_uap-toys-Flat-linf-16-255-seed1.npz"
    deltas = {("df_uap", "1"): np.load(file)["delta"], ("offset_down", ""): -EPS}
    values = []
    for name, model in victims.items():
        (row,) = results(out, metric="accuracy", victim=name)
        assert float(row["value"]) == pytest.approx(right[name].mean(), abs=1e-6)
        for (attack, seed), delta in deltas.items():
            fooled = np.argmax(model((kept.images + delta).clip(0, 1)).logits, 1) != kept.labels
            wanted = {"study": "transfer", "attack": attack, "seed": seed, "condition": ""}
            (row,) = results(out, victim=name, **wanted)
            assert (float(row["value"]), int(row["n"])) == (
                round(float(np.array(fooled).mean()), 6),
                len(kept),
            )
            values.append(fooled.mean())
    assert max(values) > 0


def test_the_csv_has_its_columns_every_study_and_every_control(out):
    rows = results(out)
    assert ",".join(rows[0]) == (
        "study,dataset,attack,substitute,victim,defence,norm,eps,seed,fold,condition,metric,"
        "value,low,high,n,rung"
    )
    studies = {"models", "transfer", "budgets", "interference", "classes", "features", "targeted"}
    assert {row["study"] for row in rows} == studies
    for name in "transfer", "budgets", "interference", "targeted":
        assert {row["attack"] for row in results(out, study=name)} > set(attacks.CONTROLS)
    for row in rows:
        count = int(row["n"])
        interval = binomtest(round(float(row["value"]) * count), count).proportion_ci(
            0.95, "wilson"
        )
        assert (float(row["low"]), float(row["high"])) == pytest.approx(interval, abs=1e-4)


def test_class_rates_follow_from_the_kept_predictions(out):
    with np.load(out / "predictions.npz") as kept:
        trials = [json.loads(trial) for trial in kept["trials"]]
        place = next(
            i for i, t in enumerate(trials) if (t["attack"], t["eps"]) == ("offset_up", EPS)
        )
        answers, labels = kept["predictions"][place, 1], kept["labels"]
    rows = results(out, study="classes", attack="offset_up", victim="toys:Flat")
    expected = [(answers != labels)[labels == label].mean() for label in np.unique(labels)]
    np.testing.assert_allclose([float(row["value"]) for row in rows], expected, atol=1e-6)


def test_class_names_stay_text(out):
    page = (out / "report.html").read_text("utf-8")
    assert "&lt;b&gt;x" in page and "<b>x" not in page
    assert not re.search(r'(src|href)="(?!data:|#)', page)
    assert {row["condition"] for row in results(out, study="classes")} == {
        "<b>x",
        "'=1+1",
        CLASSES[2],
    }
    assert r"é \$t\_{[}red]" in (out / "tables/classes-offset_up.tex").read_text("utf-8")
    assert (out / "figures/transfer_matrices.pdf").read_bytes().startswith(b"%PDF")


def test_a_second_run_does_nothing_and_shows_the_margin(again, out, tmp_path):
    assert " 0 to do" in again("--dry-run")[1]
    status, shown, progress = again()
    assert (status, progress) == (0, "")
    assert results(tmp_path, study="transfer") == results(out, study="transfer")

    def mean(attack):
        rows = results(out, study="transfer", attack=attack, condition="")
        return 100 * np.mean([float(row["value"]) for row in rows])

    (line,) = [line for line in shown.splitlines() if line.strip().startswith("df_uap")]
    margin = mean("df_uap") - max(map(mean, attacks.CONTROLS))
    assert float(line.split()[-1]) == pytest.approx(margin, abs=0.06)


def test_a_dry_run_lists_what_is_left_and_writes_nothing(again, tmp_path):
    shown = again("--dry-run", "--seeds", 7)[1]
    assert re.search(r"done +train +toys:Tiny", shown) and re.search(
        r"to do .* craft .*seed 7", shown
    )
    assert "Estimated time" in shown and not list(tmp_path.iterdir())


def test_the_perturbation_is_the_same_whatever_the_measured_data(fbua, study, out, tmp_path):
    other = toys.write_chips(tmp_path / "measured", seed=3)
    shutil.rmtree(other / "train" / CLASSES[0])
    shutil.rmtree(other / "test" / CLASSES[0])
    changes = "--mstar", other, "--victims", "toys:Flat", "--study", "transfer"
    assert fbua(*overriding(*study, *changes), "--out", tmp_path / "out")[0] == 0
    files = list((tmp_path / "out/perturbations").iterdir())
    assert len(files) == 4
    for file in files:
        assert (np.load(file)["delta"] == np.load(out / "perturbations" / file.name)["delta"]).all()


def test_changed_data_is_recomputed_but_substitutes_are_not(again, chips_folder, tmp_path):
    changed = shutil.copytree(chips_folder, tmp_path / "measured")
    first, second = sorted((changed / "test" / CLASSES[0]).iterdir())[:2]
    shutil.copy(first, second)
    shown = again("--mstar", changed, "--dry-run")[1]
    assert set(re.findall(r"^to do \S+ +(\w+)", shown, re.M)) == {"test", "choose", "score"}


def test_files_saved_models_and_a_pinned_subset(again, out, tmp_path):
    np.savez(tmp_path / "mine.npz", delta=np.full((CROP, CROP), EPS))
    ids = (out / "subset.txt").read_text("utf-8").splitlines()[::2]
    (tmp_path / "ids.txt").write_text("\r\n".join(ids) + "\r\n\r\n", "utf-8-sig")
    own = shutil.copytree(stored_model(out, "toys:Flat", "measured"), tmp_path / "own")
    changes = "--perturbation", tmp_path / "mine.npz", "--subset", tmp_path / "ids.txt"
    assert again(*changes, "--victims", own, "--allow", "toys:Flat")[0] == 0
    mine, offset = (results(tmp_path, attack=a, condition="")[0] for a in ("mine", "offset_up"))
    assert (mine["victim"], mine["value"], int(mine["n"])) == ("own", offset["value"], len(ids))


def test_a_saved_victims_classes_are_matched_by_name(again, out, tmp_path):
    own = stored_model(out, "toys:Flat", "measured")
    changes = "--victims", own, "--allow", "toys:Flat", "--study", "models"
    assert again(*changes, "--classes", *CLASSES[::-1])[0] == 0
    before = results(out, metric="accuracy", victim="toys:Flat")
    assert results(tmp_path, metric="accuracy")[0]["value"] == before[0]["value"]


def test_a_victim_with_shifted_classes_is_called_out(again, out, tmp_path):
    own = shutil.copytree(stored_model(out, "toys:Flat", "measured"), tmp_path / "own")
    card = json.loads((own / "model.json").read_text())
    (own / "model.json").write_text(json.dumps(card | {"classes": [*CLASSES[1:], CLASSES[0]]}))
    changes = "--victims", own, "--allow", "toys:Flat"
    assert "own on measured is near chance" in again(*changes, "--study", "models")[1]
    # The unshifted model gets these chips right, so the shifted one gets none of them.
    status, _, message = again(*changes, "--subset", out / "subset.txt")
    assert status == 2 and "no fooling ratio" in message and "class order" in message


def test_the_paper_preset_adds_perturbations_after_enlarging(again, monkeypatch, tmp_path):
    monkeypatch.setitem(PRESETS, "paper", replace(PRESETS["paper"], size=24, draws=1))
    assert (
        again("--preset", "paper", "--epochs", 20, "--victims", "toys:Flat", "--norm", "l2")[0] == 0
    )
    delta, meta = perturbations.load(next((tmp_path / "perturbations").iterdir()))
    assert delta.shape == (24, 24, 1) and meta["preprocessing"]["crop"] == CROP
    assert np.sqrt((delta**2).mean()) == pytest.approx(EPS, rel=1e-4)


def test_a_killed_run_resumes_to_the_same_results(fbua, study, out, tmp_path):
    command = [*map(str, study), "--study", "transfer", "--out", str(tmp_path)]
    launcher = [sys.executable, "-m", "experiments.transfer", *command[1:]]
    with subprocess.Popen(launcher, cwd=Path(__file__).parent) as process:
        while process.poll() is None and not list(tmp_path.glob("store/train/*/*/step-*[0-9]")):
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -9
    assert fbua(*command)[0] == 0
    assert results(tmp_path, study="transfer") == results(out, study="transfer")


def test_published_tables_give_the_means_in_the_papers_text():
    def mean(*key):
        return round(np.mean(list(published.fooling(*key).values())), 1)

    assert mean("cosine_uap", "mobilenet_v2", 16 / 255) == 64.6
    assert mean("cosine_uap", "mobilenet_v2", 32 / 255) == 79.3
    assert mean("gd_uap", "vgg11", 0.0627) == 61.3
    assert published.fooling("cosine_uap", "mobilenet_v2", EPS, "ZSU_23_4")["alexnet"] == 88


def test_a_repeated_option_adds_to_its_list(fbua, study, out):
    shown = fbua(*study, "--out", out, "--attack=fff", "--dry-run", "--seeds", 5)[1]
    crafts = set(re.findall(r"craft +(\w+) on .* seed (\d)", shown))
    assert crafts >= {
        (attack, seed) for attack in ("df_uap", "cosine_uap", "fff") for seed in "015"
    }


def test_an_attacker_with_the_victims_chips_is_not_called_black_box(again, chips_folder):
    assert "not a fully black-box" not in again("--study", "models")[1]
    shown = again("--study", "models", "--substitute-data", chips_folder / "train")[1]
    assert "not a fully black-box" in shown


def test_an_attack_that_never_moves_gives_no_headline_figure(again, tmp_path):
    shown = again("--attack", "df_uap", "toys:inert")[1]
    assert "toys:inert on toys:Flat failed" in shown
    assert all("never moved" in row["condition"] for row in results(tmp_path, attack="toys:inert"))
    assert not list(tmp_path.glob("perturbations/*inert*"))
