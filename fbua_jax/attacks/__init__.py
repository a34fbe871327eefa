"""Universal attacks, each a pair of pure functions, and the controls that they must beat."""

from fbua_jax.attacks.controls import CONTROLS, OFFSETS, control
from fbua_jax.attacks.data_free import fff, gd_uap
from fbua_jax.attacks.deepfool import deepfool, deepfool_uap
from fbua_jax.attacks.descent import (
    cosine_uap,
    df_uap,
    discriminative,
    initial_state,
    mean_gradient,
    targeted,
    universal,
)
from fbua_jax.attacks.registry import ATTACKS, VERSION, named, plugin_version
from fbua_jax.attacks.smooth import smooth_uap

__all__ = [
    "ATTACKS",
    "CONTROLS",
    "OFFSETS",
    "VERSION",
    "control",
    "cosine_uap",
    "deepfool",
    "deepfool_uap",
    "df_uap",
    "discriminative",
    "fff",
    "gd_uap",
    "initial_state",
    "mean_gradient",
    "named",
    "plugin_version",
    "smooth_uap",
    "targeted",
    "universal",
]
