"""The code in the manual runs, and its links lead somewhere."""

import os
import re
import shlex
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import nbformat
import numpy as np
import pytest
import tyro
from linear_toys import nearest_mean_file
from nbclient import NotebookClient
from toys import CROP, chips, linear, overriding, random_batch, results, write_chips

from fbua_jax import attacks
from fbua_jax.cli import COMMANDS

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.S)


*PLUGINS, SCRIPT = blocks(ROOT / "docs/extending.md", "python")
TRANSFER, AUDIT, HARDEN = (
    shlex.split(line)[1:] for line in blocks(ROOT / "docs/extending.md", "bash")[0].splitlines()
)


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "mine.py").write_text("\n\n".join(PLUGINS), "utf-8")
    yield tmp_path / "mine.py"
    sys.modules.pop("mine", None)


def test_the_per_image_example_is_fgsm(plugin):
    model = linear(np.random.default_rng(0).normal(size=(CROP**2, 3)))
    arguments = jax.random.key(0), model, random_batch(3), 0.1
    assert attacks.find("mine:one_step").kind == "per_image"
    np.testing.assert_allclose(
        sys.modules["mine"].one_step(*arguments), attacks.fgsm()(*arguments), atol=1e-6
    )


def test_vmap_and_pmap_run_on_four_devices(plugin):
    assert max(block.count("\n") for block in PLUGINS) < 20
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    assert subprocess.run([sys.executable, "-c", SCRIPT], env=environment).returncode == 0


def test_plugins_reach_the_table_and_an_edit_redoes_only_its_rows(
    fbua, plugin, chips_folder, other_folder
):
    arguments = [
        *TRANSFER,
        *["--mstar", chips_folder, "--substitute-data", other_folder, "--crop", CROP],
        *["--victims", "mine:Small", "--substitutes", "toys:Flat", "--study", "transfer"],
        *["--seeds", 0, "--steps", 3, "--epochs", 10],
    ]

    def jobs_after_replacing(old, new):
        plugin.write_text(plugin.read_text("utf-8").replace(old, new), "utf-8")
        sys.modules.pop("mine")
        return re.findall(
            r"^to do \S+ +(\w+) +(\S+)", fbua(*overriding(*arguments), "--dry-run")[1], re.M
        )

    arguments += ["--attack", "mine:margin", "mine:sign_descent", "mine:one_step"]
    assert fbua(*overriding(*arguments))[0] == 0
    scored = {row["attack"] for row in results(Path("runs/transfer"), victim="mine:Small")}
    assert scored > {"mine:margin", "mine:sign_descent", "mine:one_step", "cosine_uap"}
    assert set(jobs_after_replacing("eps / 8", "eps / 4")) == {
        (kind, f"mine:{name}") for kind in ("craft", "score") for name in ("margin", "sign_descent")
    } | {("score", "mine:one_step")}
    trained = [job for job in jobs_after_replacing("16, 32", "16, 24") if job[0] == "train"]
    assert trained == [("train", "mine:Small")]


@pytest.mark.parametrize(
    ("name", "rung"), [("sign_descent", "white_box"), ("one_step", "per_image")]
)
def test_a_plugin_attacks_in_an_audit_and_defends_in_a_hardening(
    fbua, plugin, chips_folder, name, rung
):
    attack, file = f"mine:{name}", nearest_mean_file(Path("m.onnx"))
    small = "--model", file, "--data", chips_folder, "--crop", CROP, "--only", "controls"
    small += "--eps", "20/255", "--effort", "quick"
    assert fbua(*overriding(*AUDIT, *small, "--attack", attack))[0] == 0
    theirs, noise = (
        results(Path("runs/audit"), attack=each, metric="fooling", condition="")[0]
        for each in (attack, "uniform")
    )
    assert theirs["rung"] == rung and float(theirs["value"]) > float(noise["value"]) + 0.2
    files = set()
    for defence in attack, "none":
        assert fbua(*overriding(*HARDEN, *small, "--defence", defence, "--epochs", 1))[0] == 0
        assert results(Path("runs/defended"), defence=defence)
        files.add(Path("runs/defended/model.onnx").read_bytes())
    assert len(files) == 2


def test_the_readme_audits_a_model_in_five_lines(tmp_path, monkeypatch, capsys):
    (program,) = blocks(ROOT / "README.md", "python")
    monkeypatch.chdir(tmp_path)
    write_chips(Path("data/mstar"), 1, partial(chips, side=88))
    nearest_mean_file(Path("mine.onnx"), 88)
    exec(program, {})
    assert program.count("\n") <= 5 and "Worst case found" in capsys.readouterr().out
    assert results(Path("runs/audit"), rung="white_box", attack="worst_case")


def test_the_notebook_runs(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS")
    notebook = nbformat.read(ROOT / "examples/audit.ipynb", 4)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    shown = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("Worst case found" in each.get("data", {}).get("text/html", "") for each in shown)
    assert results(tmp_path / "runs/notebook", rung="white_box", attack="worst_case")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_and_commands_parse(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
        assert (page.parent / target).exists()
    for block in blocks(page, "bash"):
        text = block.replace("\\\n", " ").replace("-m experiments.", "\nfbua ")
        for line in re.findall(r"^fbua (.*)", text, re.M):
            name, *arguments = shlex.split(line, comments=True)
            assert isinstance(tyro.cli(COMMANDS[name], args=arguments), COMMANDS[name])
