"""A store never serves a result that the code of today would not give."""

import ast
import hashlib
from pathlib import Path

import pytest
from linear_toys import MODEL, SIGNS, TEST

import fbua_jax
from fbua_jax.jobs.keys import VERSIONS

ROOT = Path(fbua_jax.__file__).parent
SOURCES = {
    "simulate": "simulate/*",
    "train": "train/* losses models/* models/classifiers/* models/ops/*",
    "attacks": "attacks/**/* objectives losses core/threat models/external/**/*",
    "evaluate": "evaluate/* jobs/cascade jobs/certification jobs/classification "
    "jobs/detection core/threat core/resizing",
}
# The version that each algorithm had when its code had this digest.
REVIEWED = {
    "simulate": (2, "45639bab2bad"),
    "train": (1, "3a9da80ff35a"),
    "attacks": (4, "7ee43e8d02d6"),
    "evaluate": (4, "83769cfe8aeb"),
}


def code_of(file):
    """The code without its comments, docstrings and layout."""
    tree = ast.parse(file.read_text("utf-8"))
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = ""
    return ast.unparse(tree)


@pytest.mark.parametrize("name", VERSIONS)
def test_an_algorithm_does_not_change_under_its_version(name):
    files = [sorted(ROOT.glob(f"{pattern}.py")) for pattern in SOURCES[name].split()]
    code = "".join(code_of(file) for each in files for file in each)
    found = VERSIONS[name], hashlib.sha256(code.encode()).hexdigest()[:12]
    assert all(files) and found == REVIEWED[name], (
        f"The code of {name} has changed. If the same settings can now give another result, raise "
        "its entry in jobs/keys.py. Then put its version and digest in REVIEWED."
    )


def test_a_new_version_or_an_edited_attack_is_computed_again(tmp_path, monkeypatch):
    def jobs_after(share):
        def push(key, model, batch, eps):
            return batch.images + share * eps * SIGNS

        fbua_jax.audit(MODEL, {"test": TEST}, only="per_image", attack=push, store=tmp_path)
        return len(list(tmp_path.glob("score/*/job.json")))

    first = jobs_after(1)
    assert (jobs_after(1), jobs_after(0.5)) == (first, first + 1)
    monkeypatch.setitem(VERSIONS, "attacks", VERSIONS["attacks"] + 1)
    assert jobs_after(1) == 2 * first + 1
