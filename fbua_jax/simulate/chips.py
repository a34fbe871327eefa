"""The whole chain, from a seed to labelled chips."""

from itertools import product
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32, PRNGKeyArray, ScalarLike, UInt8

from fbua_jax.errors import InputError
from fbua_jax.simulate.blueprints import CLASSES
from fbua_jax.simulate.imaging import display, form_image, image_of_ground, with_phase_noise
from fbua_jax.simulate.radar import SCENE, view_from
from fbua_jax.simulate.scatterers import phase_history
from fbua_jax.simulate.terrain import CLUTTERS, backscatter, illumination, shadow, speckle
from fbua_jax.simulate.vehicles import Vehicle
from fbua_jax.simulate.worlds import World, build_world

# As in a real collection, no vehicle is exactly on its mark.
HEADING_ERROR = 1.5  # degrees
CENTRING_ERROR = 0.3  # metres
MAX_AZIMUTHS = 3600  # ids give azimuth to a tenth of a degree


class SimulatedChips(NamedTuple):
    """Chips in order of class, then azimuth, then clutter."""

    images: UInt8[np.ndarray, "n size size"]
    labels: Int32[np.ndarray, " n"]
    ids: tuple[str, ...]


def simulate(
    world: int, depression: float, *, size: int = 128, azimuths: int = 72
) -> SimulatedChips:
    """Image the ten objects of a world from evenly spaced azimuths, on three kinds of ground.

    `world` is the seed: it gives the same objects at every `depression` (in degrees), under
    fresh speckle and noise. A smaller `size` is a centre crop of the same chips.
    """
    _check(world, depression, size, azimuths)
    scene = jax.device_put(build_world(world))
    angles = np.arange(azimuths) * 360 / azimuths
    crop = slice((SCENE - size) // 2, (SCENE + size) // 2)
    images = np.empty((len(CLASSES), azimuths, len(CLUTTERS), size, size), np.uint8)
    for index, azimuth in enumerate(angles):
        entropy = [world, round(1000 * depression), round(1000 * azimuth)]
        seed = np.random.SeedSequence(entropy).generate_state(2)
        chunk = _render(seed, scene, float(azimuth), float(depression))
        images[:, index] = np.asarray(chunk)[..., crop, crop]
    labels = np.repeat(np.arange(len(CLASSES), dtype=np.int32), azimuths * len(CLUTTERS))
    ids = tuple(
        f"{name}_dep{depression:g}_az{azimuth:05.1f}_{clutter}".replace(".", "p")
        for name, azimuth, clutter in product(CLASSES, angles, CLUTTERS)
    )
    return SimulatedChips(images.reshape(-1, size, size), labels, ids)


@jax.jit
def _render(
    seed: Array, world: World, azimuth: ScalarLike, depression: ScalarLike
) -> UInt8[Array, "classes clutters scene scene"]:
    """Every vehicle from one azimuth: a chunk of fixed shape, whatever the caller asked for."""

    def chips(task: tuple[PRNGKeyArray, Vehicle]) -> UInt8[Array, "clutters scene scene"]:
        key, vehicle = task
        pose_key, phase_key, terrain_key, speckle_key = jax.random.split(key, 4)
        error = jax.random.uniform(pose_key, (3,), minval=-1)
        view = view_from(jnp.radians(azimuth + HEADING_ERROR * error[0]), jnp.radians(depression))
        shift = CENTRING_ERROR * error[1:]
        solids = jnp.asarray(vehicle.solids)
        history = phase_history(vehicle.scatterers, solids, view, shift)
        target = form_image(with_phase_noise(phase_key, history))
        lit = illumination(shadow(solids, view, shift))
        # Clutter and thermal noise are Gaussian and pass the same filter, so one draw serves both.
        power = lit[None] * backscatter(terrain_key, world.terrain) + world.terrain.noise
        return display(target[None] + image_of_ground(speckle(speckle_key, power)), world.white)

    keys = jax.random.split(jax.random.wrap_key_data(seed, impl="threefry2x32"), len(CLASSES))
    # Reduced-precision products, the default on accelerators, would scramble the carrier's phase.
    with jax.default_matmul_precision("highest"):
        return jax.lax.map(chips, (keys, world.vehicles))


def _check(world: int, depression: float, size: int, azimuths: int) -> None:
    if world < 0:
        raise InputError(f"The simulator's seed must be 0 or more; got {world}.")
    if not 0 < depression < 90:
        raise InputError(f"Depression must be between 0 and 90 degrees; got {depression:g}.")
    if not 1 <= size <= SCENE:
        raise InputError(f"Simulated chips are 1 to {SCENE} pixels wide; got {size}.")
    if not 1 <= azimuths <= MAX_AZIMUTHS:
        raise InputError(f"The simulator takes 1 to {MAX_AZIMUTHS} azimuths; got {azimuths}.")
