"""A blueprint built as one world's vehicle: its solids, and scatterers on their surfaces."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float
from scipy.spatial import ConvexHull

from fbua_jax.simulate.blueprints import Part
from fbua_jax.simulate.scatterers import Scatterers, cylinder, dihedral, plate, trihedral
from fbua_jax.simulate.solids import corners, half_spaces

SCATTERERS = 768  # on every vehicle; fittings make up the number
UP = np.array([0.0, 0.0, 1.0])

# An amplitude of 1 focused to a point is about as bright as grass.
FITTING = 7.0
CORNER = 10.0
WHEEL = 8.0
FLASH_PER_METRE = 110.0


class Vehicle(NamedTuple):
    solids: Float[Array | np.ndarray, "parts faces 4"]
    scatterers: Scatterers


def build_vehicle(rng: np.random.Generator, blueprint: Sequence[Part]) -> Vehicle:
    """Draw one vehicle's dimensions, optional parts, fittings and reflectivities."""
    stretch = rng.uniform(0.95, 1.05, 3)
    parts = [_vary(rng, p, stretch) for p in blueprint if not p.optional or rng.random() < 0.6]
    centres: list[Scatterers] = []
    for part in parts:
        centres += _walls(rng, part) if part.shape == "block" else _curves(part)
        centres += _wheels(rng, part)
    centres += _fittings(rng, parts, SCATTERERS - len(centres))
    table = Scatterers(*map(np.stack, zip(*centres, strict=True)))
    return Vehicle(half_spaces(parts), table)


def _vary(rng: np.random.Generator, part: Part, stretch: Float[np.ndarray, "3"]) -> Part:
    rear, front = stretch[0] * np.array(part.x) + rng.uniform(-0.12, 0.12)
    bottom, top = stretch[2] * np.array(part.z)
    return part._replace(
        x=(rear, front),
        y=stretch[1] * part.y,
        width=stretch[1] * part.width * rng.uniform(0.96, 1.04),
        z=(bottom, bottom + (top - bottom) * rng.uniform(0.93, 1.07)),
        shine=part.shine * rng.lognormal(0, 0.15),
    )


def _walls(rng: np.random.Generator, part: Part) -> Iterator[Scatterers]:
    """Each wall is a plate, and makes a dihedral and two corners with what it stands on."""
    feet, heads = (corners(part)[level::2][[0, 2, 3, 1]] for level in (0, 1))
    for start, end in zip(range(4), (1, 2, 3, 0), strict=True):
        fold = feet[end] - feet[start]
        foot, head = (feet[start] + feet[end]) / 2, (heads[start] + heads[end]) / 2
        length = float(np.linalg.norm(fold))
        outward = np.cross(fold, UP) / length
        flash = FLASH_PER_METRE * part.shine * length
        yield plate((foot + head) / 2, fold, head - foot, flash * np.ptp(part.z))
        yield dihedral(foot, outward + UP, fold, flash * rng.uniform(0.2, 1))
        for share, side in ((0.05, -1), (0.95, 1)):
            at = feet[start] + share * fold + 0.25 * (head - foot)
            facing = outward + 0.5 * side * fold / length + 0.4 * UP
            yield trihedral(at, facing, CORNER * part.shine * rng.lognormal(0, 0.4))


def _curves(part: Part) -> Iterator[Scatterers]:
    """A tube flashes from the side and has a hollow mouth; a drum shows from all round."""
    centre = np.array([np.mean(part.x), part.y, np.mean(part.z)])
    length = float(np.ptp(part.x))
    if part.shape == "tube":
        flash = 0.3 * FLASH_PER_METRE * part.shine * length
        for side in np.array([(0, -1, 0), (0, 1, 0)]):
            yield cylinder(centre + side * part.width / 2, side, (length, 0, 0), flash)
        mouth = (part.x[1], *centre[1:])
        yield trihedral(mouth, (1, 0, 0), FITTING * part.shine, delay=0.2)
        return
    # The double bounce between a drum and its deck is a ring of short dihedrals.
    for angle in np.arange(8) * np.pi / 4:
        outward = np.array([np.cos(angle), np.sin(angle), 0])
        at = centre + outward * (length / 2, part.width / 2, 0) - UP * np.ptp(part.z) / 4
        amplitude = CORNER * part.shine * np.sqrt(part.width)
        yield dihedral(at, outward + UP, 0.025 * np.cross(UP, outward), amplitude)


def _wheels(rng: np.random.Generator, part: Part) -> Iterator[Scatterers]:
    """A hub traps the wave, so it shows from ahead and from behind."""
    for x in np.linspace(part.x[0] + 0.6, part.x[1] - 0.6, part.wheels):
        for side in (-1, 1):
            hub = (x, part.y + side * part.width / 2, part.z[1] / 2)
            for lean in (-0.8, 0.8):
                amplitude = WHEEL * part.shine * rng.lognormal(0, 0.3)
                yield trihedral(hub, (lean, side, 0.3), amplitude, delay=rng.uniform(0, 0.3))


def _fittings(rng: np.random.Generator, parts: Sequence[Part], count: int) -> Iterator[Scatterers]:
    """Hatches, brackets and track links: small corners strewn over sides and tops."""
    hulls = [ConvexHull(corners(part)) for part in parts]
    triangles = np.concatenate([hull.points[hull.simplices] for hull in hulls])
    normals = np.concatenate([hull.equations[:, :3] for hull in hulls])
    owners = np.repeat(np.arange(len(parts)), [len(hull.simplices) for hull in hulls])
    sides = triangles[:, 1:] - triangles[:, :1]
    areas = np.linalg.norm(np.cross(sides[:, 0], sides[:, 1]), axis=-1) / 2
    # Undersides and the top of the running gear are never seen; running gear is the most ragged.
    gear = np.array([part.wheels > 0 for part in parts])[owners]
    on_top = normals[:, 2] > 0.9
    weights = areas * np.select([normals[:, 2] < -0.9, gear & on_top, gear], [0, 0, 2], 1)
    # The number is fixed, so each fitting stands for more surface on a larger vehicle.
    typical = FITTING * np.sqrt(weights.sum() / 100)
    for face in rng.choice(len(weights), count, p=weights / weights.sum()):
        at = rng.dirichlet(np.ones(3)) @ triangles[face]
        heading = rng.uniform(0, 2 * np.pi)
        facing = normals[face] * (1, 1, 0) + (0.8 * np.cos(heading), 0.8 * np.sin(heading), 0.3)
        amplitude = typical * parts[int(owners[face])].shine * rng.lognormal(-0.1, 0.5)
        # A wave that rattles about before it leaves comes back late and weak.
        delay = rng.exponential(0.9 if gear[face] else 0.5)
        loss = np.exp(-delay / 2.5) * (0.7 if on_top[face] else 1)
        yield trihedral(at, facing, amplitude * loss, delay)
