"""Simulated SAR chips of ten vehicles, for training models without any measured data."""

from fbua_jax.simulate.blueprints import CLASSES
from fbua_jax.simulate.chips import VERSION, SimulatedChips, simulate

__all__ = ["CLASSES", "VERSION", "SimulatedChips", "simulate"]
