"""Attacks by name, built in or the user's own."""

import hashlib
import inspect
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from fbua_jax.attacks.data_free import fff, gd_uap
from fbua_jax.attacks.deepfool import deepfool_uap
from fbua_jax.attacks.gradient_uap import cosine_uap, df_uap, universal
from fbua_jax.attacks.smooth import smooth_uap
from fbua_jax.core.plugins import accepts, fingerprint, resolve
from fbua_jax.core.threat import Threat
from fbua_jax.core.types import Attack, Batch, Images, Model
from fbua_jax.errors import require

VERSION = 1  # raise it when the crafting loop, or what attacks share, would give another δ
REVISIONS = {"smooth_uap": "b"}  # change one when that attack alone would

ATTACKS: dict[str, Callable[[Threat], Attack]] = {
    "deepfool_uap": deepfool_uap,
    "df_uap": df_uap,
    "cosine_uap": cosine_uap,
    "fff": fff,
    "gd_uap": gd_uap,
    "gd_uap_range": partial(gd_uap, prior="range"),
    "gd_uap_data": partial(gd_uap, prior="data"),
    "smooth_uap": smooth_uap,
}


def named(name: str, threat: Threat) -> Attack:
    """A plug-in is a function of a `Threat`, or an objective `(model, delta, batch)`."""
    found = resolve("attack", name, ATTACKS)
    if accepts(found, 1):
        attack = found(threat)
    else:
        attack = universal(found, threat, random_start=True) if accepts(found, 3) else None
    require(
        isinstance(attack, Attack),
        f"{name} must be a function `(threat) -> Attack` or `(model, delta, batch) -> losses`.",
    )
    return attack


def is_per_image(name: str) -> bool:
    """Whether a plug-in is a function `(key, model, batch, eps) -> images`."""
    found = resolve("attack", name, {})
    return accepts(found, 4) and not (accepts(found, 1) or accepts(found, 3))


def plugin_version(name: str, threat: Threat, model: Model, side: int) -> str:
    """Changes with the source of a plug-in's module, and with what it computes.

    Only the shapes of the model's variables are used.
    """
    attack = resolve("attack", name, {}) if is_per_image(name) else named(name, threat)

    def first_step(key: PRNGKeyArray, model: Model, images: Images) -> Any:
        rows, output = jnp.arange(len(images)), model(images)
        batch = Batch(images, rows, rows >= 0, rows, output.logits)
        if output.boxes is not None:
            boxes, extent = jnp.ones((len(images), 1, 5)), jnp.full((len(images), 2), side)
            batch = Batch(images, boxes, rows >= 0, rows, extent=extent)
        if not isinstance(attack, Attack):
            return attack(key, model, batch, threat.eps)
        return attack.step(attack.init(key, images.shape[1:]), model, batch)

    computed = fingerprint(first_step, jax.random.key(0), model, jnp.zeros((2, side, side, 1)))
    source = inspect.getsource(import_module(name.partition(":")[0]))
    limits = attack[2:] if isinstance(attack, Attack) else ()
    return hashlib.sha256(repr((VERSION, computed, source, limits)).encode()).hexdigest()
