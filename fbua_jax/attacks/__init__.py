"""Universal and per-image attacks as pure functions, and the controls that they must beat."""

from fbua_jax.attacks.autoattack import AUTOATTACK, apgd_ce, apgd_t, fab_t, square
from fbua_jax.attacks.controls import CONTROLS, OFFSETS, control, noise
from fbua_jax.attacks.data_free import fff, gd_uap
from fbua_jax.attacks.ddn import ddn
from fbua_jax.attacks.deepfool import deepfool, deepfool_uap
from fbua_jax.attacks.gradient import bim, fgsm, mi_fgsm, pgd
from fbua_jax.attacks.gradient_uap import (
    cosine_uap,
    df_uap,
    discriminative,
    initial_state,
    mean_gradient,
    targeted,
    universal,
)
from fbua_jax.attacks.noise_enhancement import noe
from fbua_jax.attacks.registry import (
    ATTACKS,
    CLEAN,
    Method,
    aimed,
    certificate,
    corruption,
    find,
    from_file,
    named,
)
from fbua_jax.attacks.smooth import smooth_uap

__all__ = [
    "ATTACKS",
    "AUTOATTACK",
    "CLEAN",
    "CONTROLS",
    "OFFSETS",
    "Method",
    "aimed",
    "apgd_ce",
    "apgd_t",
    "bim",
    "certificate",
    "control",
    "corruption",
    "cosine_uap",
    "ddn",
    "deepfool",
    "deepfool_uap",
    "df_uap",
    "discriminative",
    "fab_t",
    "fff",
    "fgsm",
    "find",
    "from_file",
    "gd_uap",
    "initial_state",
    "mean_gradient",
    "mi_fgsm",
    "named",
    "noe",
    "noise",
    "pgd",
    "smooth_uap",
    "square",
    "targeted",
    "universal",
]
