"""Plates, dihedrals, trihedrals and cylinders, and their returns per frequency and angle.

All four are cases of one attributed scattering centre: a broad lobe, narrowed by a sinc along
each straight edge, times a power of frequency.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float
from numpy.typing import ArrayLike

from fbua_jax.simulate.radar import BAND, CARRIER, View
from fbua_jax.simulate.solids import blocked

CLEARANCE = 0.02  # metres; a ray starts this far out, so that its own surface does not block it


class Scatterers(NamedTuple):
    """One scattering centre, or with leading axes a table of them."""

    position: Float[Array | np.ndarray, "*n 3"]
    facing: Float[Array | np.ndarray, "*n 3"]  # unit vector along the lobe
    edges: Float[Array | np.ndarray, "*n 2 3"]  # zero where there is no straight edge
    amplitude: Float[Array | np.ndarray, "*n"]
    focus: Float[Array | np.ndarray, "*n"]  # the lobe is the cosine to this power
    exponent: Float[Array | np.ndarray, "*n"]  # of frequency
    delay: Float[Array | np.ndarray, "*n"]  # metres of extra range, from bouncing about


NO_EDGE = (0.0, 0.0, 0.0)


def plate(at: ArrayLike, edge: ArrayLike, other_edge: ArrayLike, amplitude: float) -> Scatterers:
    """A rectangle, facing along edge × other_edge, which flashes only when seen square on."""
    facing = np.cross(np.asarray(edge), np.asarray(other_edge))
    return _centre(at, facing, (edge, other_edge), amplitude, focus=1, exponent=1)


def dihedral(at: ArrayLike, facing: ArrayLike, fold: ArrayLike, amplitude: float) -> Scatterers:
    """Two faces at a right angle, bright from any direction square to their fold."""
    return _centre(at, facing, (fold, NO_EDGE), amplitude, focus=1, exponent=1)


def trihedral(at: ArrayLike, facing: ArrayLike, amplitude: float, delay: float = 0) -> Scatterers:
    """A corner, bright over a wide cone."""
    return _centre(at, facing, (NO_EDGE, NO_EDGE), amplitude, focus=2, exponent=1, delay=delay)


def cylinder(at: ArrayLike, facing: ArrayLike, axis: ArrayLike, amplitude: float) -> Scatterers:
    """One side of a cylinder, equally bright from any direction square to its axis."""
    return _centre(at, facing, (axis, NO_EDGE), amplitude, focus=0, exponent=0.5)


def _centre(
    at: ArrayLike,
    facing: ArrayLike,
    edges: tuple[ArrayLike, ArrayLike],
    amplitude: float,
    *,
    focus: float,
    exponent: float,
    delay: float = 0,
) -> Scatterers:
    unit = np.asarray(facing) / np.linalg.norm(np.asarray(facing))
    fields = at, unit, edges, amplitude, focus, exponent, delay
    return Scatterers(*(np.asarray(field, np.float32) for field in fields))


def phase_history(
    scatterers: Scatterers,
    solids: Float[Array, "parts faces 4"],
    view: View,
    shift: Float[Array, "2"],
) -> Complex[Array, "frequency angle"]:
    """The sum of the visible returns, with the vehicle moved by (cross-range, range).

    Samples lie on a rectangle in spatial frequency, as they do after polar formatting. Over so
    narrow an aperture each return is a function of frequency times one of angle, so the sum is
    one matrix product.
    """
    position, facing, edges, amplitude, focus, exponent, delay = map(jnp.asarray, scatterers)
    cosine = facing @ view.to_radar
    hidden = blocked(solids, position + CLEARANCE * facing, view.to_radar)
    strength = jnp.where((cosine > 0) & ~hidden, amplitude * jnp.abs(cosine) ** focus, 0)

    cross_range = position @ view.across + shift[0]
    slant_range = delay - position @ view.to_radar + shift[1]
    tilt = -CARRIER * edges @ view.to_radar
    # Only the first edge is long enough for its sinc to change across the aperture.
    strength = strength * jnp.sinc(tilt[:, 1]) * _phasor(CARRIER * slant_range)
    pattern = jnp.sinc(tilt[:, :1] + jnp.outer(edges[:, 0] @ view.across, BAND))
    by_angle = pattern * _ramps(cross_range)
    colour = jnp.exp(jnp.outer(exponent, np.log1p(BAND / CARRIER)))
    by_frequency = strength[:, None] * colour * _ramps(slant_range)
    return by_frequency.T @ by_angle


def _ramps(distances: Float[Array, " n"]) -> Complex[Array, "n band"]:
    return _phasor(jnp.outer(distances, BAND))


def _phasor(cycles: Float[Array, "*shape"]) -> Complex[Array, "*shape"]:
    return jnp.exp(-2j * jnp.pi * cycles)
