"""Training: the one loop, its augmentation and its defences."""

from fbua_jax.train.loop import VERSION, compile_steps, gradients, start, train

__all__ = ["VERSION", "compile_steps", "gradients", "start", "train"]
