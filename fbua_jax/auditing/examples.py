"""The changed chips of a rung's worst case: in the report, and as files."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from fbua_jax import data
from fbua_jax.auditing.verdict import Verdict, WorstCase
from fbua_jax.core.types import Batch
from fbua_jax.evaluate.classify import blocks
from fbua_jax.report import figures
from fbua_jax.report.blocks import Plot

_PAIRS = 3


def _strongest(verdict: Verdict, case: WorstCase) -> tuple[np.ndarray, np.ndarray]:
    """For each chip, which of the trials used leaves the lowest margin, and that margin."""
    margins = np.array([verdict.engine.arrays(trial)["margins"] for trial in case.used])
    # A tie has a margin of 0, and may be right or wrong.
    ranks = np.where([verdict.right(trial) for trial in case.used], np.inf, margins)
    return ranks.argmin(0), margins.min(0)


def changed(verdict: Verdict, case: WorstCase, rows: np.ndarray) -> np.ndarray:
    """Those chips as the worst case changes them. A per-image attack keeps only its successes."""
    images = np.array(verdict.chips.images[rows])
    if case.rung != "per_image":
        change = verdict.engine.change(case.used[0], verdict.model.shape)
        return np.concatenate(
            [change(Batch(b.images, None, ids=rows[b.ids])) for b in blocks(images)]
        )
    chosen, was_right = _strongest(verdict, case)[0], verdict.right(verdict.clean)
    for number, trial in enumerate(case.used):
        wrong = ~verdict.right(trial)
        taken = (wrong & was_right & (chosen == number))[rows]
        images[taken] = verdict.engine.arrays(trial)["mistaken"][np.cumsum(wrong)[rows[taken]] - 1]
    return images


def worst_examples(verdict: Verdict, cases: Sequence[WorstCase]) -> Plot:
    caption = (
        "The worst examples of each rung: its change at full contrast, then clean chips beside "
        "changed ones, with the model's answers."
    )
    grid = {str(case.rung): _pictures(verdict, case) for case in cases}
    return Plot("perturbations", caption, partial(figures.pictures, grid))


def _pictures(verdict: Verdict, case: WorstCase) -> list[figures.Picture]:
    """Take the chips with the lowest margins, each of another class."""
    chips, (chosen, margins) = verdict.chips, _strongest(verdict, case)
    order = np.argsort(margins, kind="stable")
    order = order[verdict.right(verdict.clean)[order]]
    rows = order[np.sort(np.unique(chips.labels[order], return_index=True)[1])[:_PAIRS]]
    clean, after = np.array(chips.images[rows]), changed(verdict, case, rows)
    delta = verdict.engine.delta(case.used[0], verdict.model.shape)
    pictures = [figures.change_picture(after[0] - clean[0] if delta is None else delta, "change")]
    for row, image, attacked in zip(rows, clean, after, strict=True):
        answer = verdict.engine.arrays(case.used[chosen[row]])["predictions"][row]
        pictures += [
            figures.Picture(image, 0, 1, chips.classes[chips.labels[row]]),
            figures.Picture(
                attacked, 0, 1, f"→ {chips.classes[answer] if answer >= 0 else 'other'}"
            ),
        ]
    return pictures


def image_files(verdict: Verdict, case: WorstCase, as_arrays: bool) -> dict[str, bytes]:
    """Encode every chip of a worst case without loss, as data that reads back."""
    chips = replace(verdict.chips, images=changed(verdict, case, np.arange(len(verdict.chips))))
    if as_arrays:
        return {"images.npz": data.encode_arrays(chips)}
    return dict(data.encode_chips(chips, verdict.model.data.preprocessing.scale))
