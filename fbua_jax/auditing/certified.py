"""The certified rung in a report: its figures, its curve, and what it promises."""

from functools import partial
from typing import Any

import numpy as np

from fbua_jax.auditing.verdict import Verdict, WorstCase
from fbua_jax.evaluate import smoothing
from fbua_jax.evaluate.metrics import Rate, wilson
from fbua_jax.report import figures
from fbua_jax.report.blocks import Block, Plot
from fbua_jax.settings import show_eps

_PROMISE = (
    "A certificate is about the smoothed model, which adds the noise to each chip many times and "
    "takes the commonest answer. It promises that no change within the radius, in either norm, "
    "alters that answer on that chip. It promises nothing about the plain model, about larger "
    "changes, or about other chips, and a chip with no certificate may still be robust."
)


def _share(hits: np.ndarray) -> Rate:
    return wilson(float(hits.mean()), len(hits))


def certified_rates(verdict: Verdict, case: WorstCase) -> dict[str, Rate]:
    """The chips that are right and certified at the budget, right at any radius, or unanswered."""
    (trial,) = case.trials
    return {
        "accuracy": case.accuracy,
        "smoothed_accuracy": verdict.accuracy(trial),
        "abstention": _share(verdict.array(trial, "predictions") == smoothing.ABSTAINED),
    }


def certificate_settings(verdict: Verdict, case: WorstCase) -> dict[str, Any]:
    """σ, the draws, the confidence, and the largest radius that they allow."""
    options = dict(case.trials[0].method.options)
    pixels = int(np.prod(verdict.chips.images.shape[1:]))
    largest = smoothing.radius(options["draws"], options["draws"], options["sigma"], pixels)
    return options | {"confidence": 1 - smoothing.ALPHA, "largest_radius": float(largest)}


def certified_sentence(verdict: Verdict, case: WorstCase) -> str:
    rates, used = certified_rates(verdict, case), certificate_settings(verdict, case)
    return (
        f"Smoothed with noise of σ = {used['sigma']:g}, it gets "
        f"{rates['smoothed_accuracy'].value:.1%} right and abstains on "
        f"{rates['abstention'].value:.1%}. {case.accuracy.value:.1%} are right and certified "
        f"within {show_eps(case.threat.eps)}, each with {used['confidence']:.1%} confidence from "
        f"{used['draws']:,} draws. {_PROMISE}"
    )


def out_of_reach(verdict: Verdict, case: WorstCase) -> str:
    """Say so if the settings could not certify the budget for any model."""
    largest = certificate_settings(verdict, case)["largest_radius"]
    return (largest < case.threat.eps) * (
        f"With this --sigma and --draws, no radius above {show_eps(largest)} can be certified, so "
        f"certified accuracy at {show_eps(case.threat.eps)} is 0 for any model. Lower --eps."
    )


def certified_blocks(verdict: Verdict) -> list[Block]:
    if not verdict.certified:
        return []
    case = verdict.certified[0]
    right, radii = verdict.right(case.trials[0]), verdict.array(case.trials[0], "radii")
    reach = np.linspace(0, 1.05 * certificate_settings(verdict, case)["largest_radius"], 100)
    points = [(255 * radius, _share(right & (radii >= radius))) for radius in reach]
    named = {"right and certified": figures.rate_curve(points)}
    draw = partial(figures.curves, named, "radius, in grey levels of 255", "chips, %", dense=True)
    caption = "The smoothed model's certified accuracy by radius, a root mean square."
    return [Plot("certified", caption, draw)]
