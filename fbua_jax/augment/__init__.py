"""Augmentation for training. It runs on the host, so the number of devices cannot change it."""

from fbua_jax.augment.chips import Draw, chip_batches, random_brightness, random_crops
from fbua_jax.augment.scenes import scene_batches

__all__ = ["Draw", "chip_batches", "random_brightness", "random_crops", "scene_batches"]
