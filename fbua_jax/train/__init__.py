"""Training: the one loop, its augmentation and its defences."""

from fbua_jax.train.loop import train
from fbua_jax.train.steps import TrainState, compile_steps, gradients, start

__all__ = ["TrainState", "compile_steps", "gradients", "start", "train"]
