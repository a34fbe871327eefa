"""The key under which a store keeps a job: a hash of all that its result depends on."""

import hashlib
import inspect
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from fbua_jax.attacks import Method
from fbua_jax.core.plugins import fingerprint
from fbua_jax.core.threat import Threat
from fbua_jax.core.types import Attack, Batch, Images, Model, Shape

type Algorithm = Literal["simulate", "train", "attacks", "evaluate"]

# Raise one when the same settings would give another result. tests/test_keys.py sees to it.
VERSIONS: dict[Algorithm, int] = {"simulate": 2, "train": 1, "attacks": 4, "evaluate": 4}


def key(settings: Mapping[str, Any], algorithms: Iterable[Algorithm], inputs: Sequence[str]) -> str:
    """Hash a job's settings, the backend, its algorithms' versions, and its inputs' digests."""
    version = sum(VERSIONS[name] for name in algorithms)  # they only rise, and so does their sum
    fields = {**settings, "version": version, "backend": jax.default_backend()}
    text = json.dumps([fields, inputs], sort_keys=True, default=asdict)
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def plugin_code(method: Method, threat: Threat, model: Model, shape: Shape) -> str:
    """Hash the source file of a user's attack, and what it computes on a model of those shapes."""
    attack = method.built(threat)

    def first_step(key: PRNGKeyArray, model: Model, images: Images) -> Any:
        rows, output = jnp.arange(len(images)), model(images)
        batch = Batch(images, rows, rows >= 0, rows, output.logits)
        if output.boxes is not None:
            boxes, extent = jnp.ones((len(images), 1, 5)), jnp.full((len(images), 2), shape[0])
            batch = Batch(images, boxes, rows >= 0, rows, extent=extent)
        if not isinstance(attack, Attack):
            return attack(key, model, batch, threat.eps)
        return attack.step(attack.init(key, shape), model, batch)

    computed = fingerprint(first_step, jax.random.key(0), model, jnp.zeros((2, *shape)))
    file = getattr(inspect.getmodule(method.plugin), "__file__", None)  # a notebook has none
    source = Path(file).read_bytes() if file and Path(file).is_file() else b""
    limits = attack[2:] if isinstance(attack, Attack) else ()
    return hashlib.sha256(repr((computed, source, limits)).encode()).hexdigest()
