"""Everything that a seed fixes: the vehicles, the ground, and how chips are displayed."""

from typing import NamedTuple

import jax
import numpy as np

from fbua_jax.simulate.blueprints import BLUEPRINTS, CLASSES
from fbua_jax.simulate.terrain import Terrain
from fbua_jax.simulate.vehicles import Vehicle, build_vehicle


class World(NamedTuple):
    vehicles: Vehicle  # stacked, in the order of CLASSES
    terrain: Terrain
    white: float  # where grey levels saturate, in deviations above a chip's mean


def build_world(seed: int) -> World:
    """Draw a world. These are small tables, so NumPy makes them with nothing to compile."""
    rng = np.random.default_rng(seed)
    grass = _power(rng.uniform(-3.5, 0))
    terrain = Terrain(
        grass=grass,
        road=grass * _power(rng.uniform(-4, -2)),
        noise=grass * _power(rng.uniform(-14, -11)),
        tufts=rng.uniform(0.55, 0.8),
        patches=rng.uniform(0.08, 0.25),
        plots=rng.uniform(0.25, 0.5),
    )
    white = rng.uniform(4.0, 5.2)
    vehicles = [build_vehicle(rng, BLUEPRINTS[name]) for name in CLASSES]
    return World(jax.tree.map(lambda *fields: np.stack(fields), *vehicles), terrain, white)


def _power(decibels: float) -> float:
    return 10 ** (decibels / 10)
