"""The ten objects, each a few solid parts. They are generic vehicles, not MSTAR's."""

from typing import Literal, NamedTuple


class Part(NamedTuple):
    """A block, an upright cylinder (drum) or a lengthwise one (tube), in metres."""

    shape: Literal["block", "drum", "tube"]
    x: tuple[float, float]  # rear, front
    width: float
    z: tuple[float, float]  # bottom, top
    y: float = 0.0
    taper: tuple[float, float] = (1.0, 1.0)  # the top's length and width over the bottom's
    shine: float = 1.0  # relative amplitude of its returns
    wheels: int = 0  # on each side
    optional: bool = False  # absent from some worlds


BLUEPRINTS: dict[str, tuple[Part, ...]] = {
    # A small open dozer.
    "bulldozer_a": (
        Part("block", (-1.8, 1.2), 2.1, (0, 0.8), wheels=4, shine=1.3),
        Part("block", (-0.3, 1.3), 1.0, (0.6, 1.5), shine=1.5),
        Part("block", (-1.7, -0.8), 1.5, (0.6, 1.4), shine=1.8),
        Part("block", (1.8, 2.1), 2.7, (0, 0.9), shine=1.6),
        Part("drum", (0.6, 0.8), 0.2, (1.3, 2.2), y=0.3, optional=True),
    ),
    # A large one, with a tall cab and a ripper.
    "bulldozer_b": (
        Part("block", (-2.1, 1.7), 2.9, (0, 1.1), wheels=5, shine=1.3),
        Part("block", (-0.3, 1.9), 1.3, (0.9, 2.0), shine=1.4),
        Part("block", (-1.9, -0.3), 1.8, (0.9, 3.2), taper=(0.85, 0.85), shine=1.4),
        Part("block", (2.5, 2.9), 4.0, (0, 1.4), shine=1.7),
        Part("block", (-3.0, -2.1), 1.2, (0.2, 1.0), shine=1.8),
        Part("drum", (0.9, 1.2), 0.3, (1.8, 3.0), y=-0.3, optional=True),
    ),
    # A short four-wheeled scout car.
    "carrier_a": (
        Part("block", (-2.4, 2.4), 2.1, (0, 0.9), wheels=2, shine=0.8),
        Part("block", (-2.7, 2.7), 2.2, (0.7, 1.7), taper=(0.65, 0.7), shine=0.6),
        Part("drum", (-0.7, 0.5), 1.2, (1.5, 2.2), taper=(0.7, 0.7), shine=0.6),
        Part("block", (-2.5, -2.0), 0.7, (1.0, 1.7), y=0.5, optional=True),
    ),
    # A long eight-wheeled troop carrier.
    "carrier_b": (
        Part("block", (-3.5, 3.4), 2.7, (0, 1.1), wheels=4, shine=0.9),
        Part("block", (-3.8, 3.8), 2.8, (0.9, 2.0), taper=(0.8, 0.65), shine=0.6),
        Part("drum", (1.1, 2.3), 1.2, (1.8, 2.5), taper=(0.7, 0.7), shine=0.8),
        Part("tube", (-3.6, -2.4), 0.3, (1.6, 1.9), y=1.1, optional=True),
    ),
    # A low hull, with a round turret at the rear.
    "howitzer_a": (
        Part("block", (-3.3, 3.1), 2.7, (0, 0.8), wheels=7),
        Part("block", (-3.5, 3.5), 2.7, (0.6, 1.3), taper=(0.9, 0.95), shine=0.7),
        Part("drum", (-3.3, -0.9), 2.3, (1.1, 2.3), taper=(0.8, 0.8), shine=1.5),
        Part("tube", (-1.2, 3.0), 0.22, (1.75, 1.97)),
        Part("block", (-3.7, -3.2), 1.4, (1.4, 2.0), optional=True),
    ),
    # A wide hull, with a tall square turret and a long gun.
    "howitzer_b": (
        Part("block", (-3.4, 3.3), 3.4, (0, 1.0), wheels=6, shine=1.1),
        Part("block", (-3.6, 3.6), 3.5, (0.8, 1.6), taper=(0.95, 1.0)),
        Part("block", (-2.7, 1.0), 3.1, (1.4, 3.1), taper=(0.9, 0.9), shine=1.7),
        Part("tube", (0.8, 6.0), 0.3, (2.2, 2.5), shine=1.4),
        Part("drum", (-1.6, -0.9), 0.7, (2.9, 3.4), y=0.8, optional=True),
    ),
    # A light tank, with a small turret well forward.
    "tank_a": (
        Part("block", (-2.6, 2.5), 2.9, (0, 0.8), wheels=5, shine=1.1),
        Part("block", (-2.8, 2.8), 3.0, (0.6, 1.15), taper=(0.85, 0.95), shine=0.9),
        Part("drum", (-0.1, 1.7), 1.8, (1.0, 1.8), taper=(0.7, 0.7), shine=1.7),
        Part("tube", (1.4, 3.9), 0.18, (1.4, 1.58)),
        Part("block", (-2.6, -1.9), 0.6, (1.0, 1.4), y=-1.0, optional=True),
    ),
    # A battle tank, with fuel drums at the rear.
    "tank_b": (
        Part("block", (-3.2, 3.2), 3.6, (0, 0.9), wheels=6),
        Part("block", (-3.4, 3.5), 3.7, (0.7, 1.4), taper=(0.9, 1.0), shine=1.2),
        Part("drum", (-1.3, 1.5), 2.7, (1.2, 2.2), taper=(0.7, 0.7), shine=1.8),
        Part("tube", (1.2, 5.9), 0.25, (1.65, 1.9), shine=1.4),
        Part("block", (-4.1, -3.5), 2.4, (1.0, 1.7), shine=2.0),
        Part("drum", (-0.5, 0.2), 0.7, (2.0, 2.5), y=-0.6, optional=True),
    ),
    # A flatbed.
    "truck_a": (
        Part("block", (-3.0, 3.0), 2.1, (0, 0.9), wheels=2, shine=0.9),
        Part("block", (-3.2, 0.6), 2.3, (0.7, 1.2), shine=1.1),
        Part("block", (0.9, 2.2), 2.1, (0.7, 2.5), taper=(0.8, 0.9), shine=1.5),
        Part("block", (2.1, 3.3), 1.6, (0.7, 1.6), taper=(0.9, 0.8)),
        Part("drum", (-2.6, -2.0), 0.6, (1.0, 1.8), y=0.5, optional=True),
    ),
    # A long box van.
    "truck_b": (
        Part("block", (-3.9, 4.0), 2.3, (0, 1.1), wheels=3, shine=1.1),
        Part("block", (-4.3, 1.7), 2.5, (0.9, 3.3), shine=0.6),
        Part("block", (2.4, 4.2), 2.3, (0.9, 2.5), taper=(0.85, 0.9), shine=1.4),
        Part("drum", (1.9, 2.2), 0.3, (0.9, 3.0), y=0.9, optional=True),
    ),
}

CLASSES: tuple[str, ...] = tuple(sorted(BLUEPRINTS))
MAX_PARTS = max(len(parts) for parts in BLUEPRINTS.values())
