"""Parts as convex solids, and the rays that they block."""

from collections.abc import Sequence
from itertools import product

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float
from scipy.spatial import ConvexHull

from fbua_jax.simulate.blueprints import MAX_PARTS, Part

CYLINDER_SIDES = 8
MAX_FACES = CYLINDER_SIDES + 2


def corners(part: Part) -> Float[np.ndarray, "corners 3"]:
    """A part's vertices. Cylinders are octagonal prisms."""
    angles = (np.arange(CYLINDER_SIDES) + 0.5) * 2 * np.pi / CYLINDER_SIDES
    ring = np.stack([np.cos(angles), np.sin(angles)], -1) / np.cos(angles[0])
    unit = np.array(
        {
            "block": list(product((-1.0, 1.0), repeat=3)),
            "drum": [(x, y, z) for x, y in ring for z in (-1, 1)],
            "tube": [(x, y, z) for y, z in ring for x in (-1, 1)],
        }[part.shape]
    )
    unit[unit[:, 2] > 0, :2] *= part.taper
    centre = np.array([np.mean(part.x), part.y, np.mean(part.z)])
    return centre + unit * np.array([np.ptp(part.x), part.width, np.ptp(part.z)]) / 2


def half_spaces(parts: Sequence[Part]) -> Float[np.ndarray, "parts faces 4"]:
    """Rows (normal, offset), with normal . point + offset < 0 inside a part.

    Every vehicle is padded to the same shape, so that one compiled program serves them all.
    """
    underground = (0.0, 0.0, 1.0, 1.0)
    solids = np.tile(underground, (MAX_PARTS, MAX_FACES, 1))
    for solid, part in zip(solids, parts, strict=False):
        # Qhull cuts each face into triangles, which repeat its equation.
        faces = np.unique(ConvexHull(corners(part)).equations, axis=0)
        solid[:] = faces[np.arange(MAX_FACES) % len(faces)]
    return solids


def blocked(
    solids: Float[Array, "parts faces 4"],
    points: Float[Array, "n 3"],
    direction: Float[Array, "3"],
) -> Bool[Array, " n"]:
    """Whether the ray from each point, along one direction, passes through any solid."""
    rate = solids[..., :3] @ direction
    rate = jnp.where(jnp.abs(rate) < 1e-6, 1e-6, rate)[..., None]
    homogeneous = jnp.concatenate([points.T, jnp.ones((1, len(points)))])
    crossing = (-solids / rate) @ homogeneous
    # Inside a convex solid, a ray has passed every face that it enters and none that it leaves.
    enters = jnp.where(rate < 0, crossing, 0).max(1)
    leaves = jnp.where(rate > 0, crossing, jnp.inf).min(1)
    return (enters < leaves).any(0)
