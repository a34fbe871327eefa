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
    grass = _power(rng.uniform(-1.5, 2))
    terrain = Terrain(
        grass=grass,
        road=grass * _power(rng.uniform(-5, -2.5)),
        noise=grass * _power(rng.uniform(-15, -12)),
        tufts=rng.uniform(0.4, 0.7),
        patches=rng.uniform(0.08, 0.25),
    )
    white = rng.uniform(3.6, 5.0)
    vehicles = [build_vehicle(rng, BLUEPRINTS[name]) for name in CLASSES]
    return World(jax.tree.map(lambda *fields: np.stack(fields), *vehicles), terrain, white)


def _power(decibels: float) -> float:
    return 10 ** (decibels / 10)
