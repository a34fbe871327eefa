"""Running models over images, and measuring their answers."""

from fbua_jax.evaluate.classify import adding, predictor, scores
from fbua_jax.evaluate.loop import attacking, call_size, runner

__all__ = ["adding", "attacking", "call_size", "predictor", "runner", "scores"]
