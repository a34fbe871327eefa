"""The changed chips of a rung's worst case: in the report, and as files."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from fbua_jax import data
from fbua_jax.auditing.options import UNIVERSAL
from fbua_jax.auditing.verdict import Verdict, WorstCase
from fbua_jax.core.types import Batch
from fbua_jax.evaluate.classify import blocks
from fbua_jax.report import figures
from fbua_jax.report.blocks import Plot

_PAIRS = 3


def _strongest(verdict: Verdict, case: WorstCase) -> tuple[np.ndarray, np.ndarray]:
    """For each chip, which of the trials used leaves the lowest margin, and that margin."""
    margins = np.array([verdict.array(trial, "margins", case.split) for trial in case.used])
    # A tie has a margin of 0, and may be right or wrong.
    ranks = np.where([verdict.right(trial, case.split) for trial in case.used], np.inf, margins)
    return ranks.argmin(0), margins.min(0)


def changed(verdict: Verdict, case: WorstCase, rows: np.ndarray) -> np.ndarray:
    """Those chips as the worst case changes them. Unless it is universal, only those it fools."""
    images, chosen = np.array(case.split.load().images[rows]), _strongest(verdict, case)[0]
    taken = (verdict.right(case.used[0].clean) & ~case.right)[rows] | (case.rung in UNIVERSAL)
    for number, trial in enumerate(case.used):
        if not len(picked := np.flatnonzero(taken & (chosen[rows] == number))):
            continue
        if trial.method.kind == "per_image":
            is_same = trial.split is case.split
            ids = rows[picked] if is_same else verdict.places(case.split)[rows[picked]]
            kept = np.searchsorted(verdict.array(trial, "mistaken_rows"), ids)
            images[picked] = verdict.array(trial, "mistaken")[kept]
        else:
            change = verdict.engine.change(trial, verdict.model.shape)
            parts = (Batch(b.images, None, ids=rows[picked][b.ids]) for b in blocks(images[picked]))
            made = np.concatenate([change(part) for part in parts])
            if case.rung in UNIVERSAL:
                return made  # which may be enlarged
            images[picked] = made
    return images


def worst_examples(verdict: Verdict, cases: Sequence[WorstCase]) -> Plot:
    caption = (
        "The worst examples of each rung: its change at full contrast, then clean chips beside "
        "changed ones, with the model's answers."
    )
    grid = {str(case.rung): _pictures(verdict, case) for case in cases if case.fooling.n}
    return Plot("perturbations", caption, partial(figures.pictures, grid))


def _pictures(verdict: Verdict, case: WorstCase) -> list[figures.Picture]:
    """Take the chips with the lowest margins, each of another class."""
    chips, (chosen, margins) = case.split.load(), _strongest(verdict, case)
    order = np.argsort(margins, kind="stable")
    order = order[verdict.right(case.used[0].clean)[order]]
    rows = order[np.sort(np.unique(chips.labels[order], return_index=True)[1])[:_PAIRS]]
    clean, after = np.array(chips.images[rows]), changed(verdict, case, rows)
    delta = verdict.engine.delta(case.used[0], verdict.model.shape)
    pictures = [figures.change_picture(after[0] - clean[0] if delta is None else delta, "change")]
    for row, image, attacked in zip(rows, clean, after, strict=True):
        answer = verdict.answer(case.used[chosen[row]], row, case.split)
        pictures += [
            figures.Picture(image, 0, 1, chips.classes[chips.labels[row]]),
            figures.Picture(attacked, 0, 1, f"→ {answer}"),
        ]
    return pictures


def image_files(verdict: Verdict, case: WorstCase, as_arrays: bool) -> dict[str, bytes]:
    """Encode every chip of a worst case without loss, as data that reads back."""
    chips = replace(case.split.load(), images=changed(verdict, case, np.arange(case.split.size)))
    if as_arrays:
        return {"images.npz": data.encode_arrays(chips)}
    return dict(data.encode_chips(chips, verdict.model.data.preprocessing.scale))
