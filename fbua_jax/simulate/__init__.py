"""Simulated SAR chips of ten vehicles, for training models without any measured data."""

from fbua_jax.simulate.blueprints import CLASSES
from fbua_jax.simulate.chips import SimulatedChips, simulate

DEPRESSIONS = {"train": 17, "test": 15}

__all__ = ["CLASSES", "DEPRESSIONS", "SimulatedChips", "simulate"]
