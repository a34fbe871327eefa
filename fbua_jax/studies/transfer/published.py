"""Figures from Peng et al., An Empirical Study of Fully Black-Box and Universal Adversarial Attack
for SAR Target Recognition, Remote Sensing, 2022. All rates are in percent."""

import csv
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from fbua_jax.data.names import class_key
from fbua_jax.presets import EIGHT
from fbua_jax.settings import show_eps


class PublishedModel(NamedTuple):
    parameters: int
    multiply_adds: float  # billions
    measured_accuracy: float
    simulated_accuracy: float


MODELS = {
    "alexnet": PublishedModel(58_299_082, 1.06, 96.3, 94.2),
    "vgg11": PublishedModel(128_814_154, 2.02, 98.1, 96.5),
    "resnet50": PublishedModel(23_522_250, 4.04, 96.4, 92.8),
    "densenet121": PublishedModel(6_957_706, 2.80, 97.8, 96.4),
    "mobilenet_v2": PublishedModel(2_236_106, 0.31, 97.4, 96.0),
    "aconvnet": PublishedModel(303_498, 0.04, 98.1, 94.5),
    "shufflenet_v2": PublishedModel(1_263_422, 0.14, 96.9, 96.6),
    "squeezenet": PublishedModel(726_474, 0.26, 97.1, 94.0),
}

# The means of Figure 4 at 16/255, from the text: over all substitutes, and of the best one.
MEANS = {"df_uap": (58.4, 62.4), "cosine_uap": (62.4, 64.6), "gd_uap": (49.8, 61.3)}


@cache
def _tables() -> dict[tuple[str, str, str, str], dict[str, float]]:
    text = (files(__package__) / "published.csv").read_text()
    return {
        (
            row["attack"],
            row["substitute"],
            row["grey_levels"] + "/255",
            class_key(row["condition"]),
        ): {victim: float(row[victim]) for victim in EIGHT}
        for row in csv.DictReader(text.splitlines())
    }


def fooling(attack: str, substitute: str, eps: float, condition: str = "") -> dict[str, float]:
    """The paper's L-infinity rates by victim, from Tables 4 to 6 and A1 to A6; or none."""
    return _tables().get((attack, substitute, show_eps(eps), class_key(condition)), {})
