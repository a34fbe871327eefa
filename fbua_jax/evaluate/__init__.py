"""Running models over images, and measuring their answers."""

from fbua_jax.evaluate.classify import (
    VERSION,
    ByRow,
    Change,
    Predictor,
    adding,
    attacking,
    call_size,
    logits_of,
    over_rows,
    predictor,
    runner,
    scores,
)

__all__ = [
    "VERSION",
    "ByRow",
    "Change",
    "Predictor",
    "adding",
    "attacking",
    "call_size",
    "logits_of",
    "over_rows",
    "predictor",
    "runner",
    "scores",
]
