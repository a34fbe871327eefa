"""The job that crafts a universal perturbation."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from fbua_jax import evaluate, perturbations
from fbua_jax.attacks import Method
from fbua_jax.attacks.crafting import Crafted, count_steps, craft, craft_on_scenes
from fbua_jax.core.devices import on_cpu
from fbua_jax.core.threat import Threat
from fbua_jax.core.types import Progress
from fbua_jax.data import Chips
from fbua_jax.errors import require
from fbua_jax.jobs.arguments import file_name
from fbua_jax.jobs.keys import plugin_code
from fbua_jax.jobs.models import OpenModel
from fbua_jax.jobs.schedule import worth_sharing
from fbua_jax.jobs.store import Job, Store
from fbua_jax.perturbations import Perturbation
from fbua_jax.settings import Crafting, show_eps

_FILE = "uap.npz"
_STEPS_PER_CALL = 16  # on a GPU, where starting a call takes as long as a step


def crafting_job(method: Method, targets: Sequence[OpenModel], threat: Threat, seed: int) -> Job:
    """Plan to craft against the models, on the first one's training images. No others are read."""
    first, names = targets[0], [model.name for model in targets]
    data, settings, options = first.data, method.crafting or Crafting(), dict(method.options)
    require(
        all(model.classes == first.classes for model in targets),
        f"Models crafted on together need the same classes in the same order: {', '.join(names)}.",
    )
    require(
        all(model.shape == first.shape for model in targets),
        f"Models crafted on together need chips of the same shape: {', '.join(names)}.",
    )
    require(method.kind == "universal" or not targets[1:], f"{method.name} takes one model.")
    attack = method.built(threat) if method.kind == "universal" else None
    meta = {
        **asdict(threat),
        "attack": method.name,
        "target": None if options.get("target") is None else first.classes[options["target"]],
        "move": [first.classes[label] for label in options.get("move", ())],
        "substitutes": [model.title for model in targets],
        "data": data.name,
        "seed": seed,
        "preprocessing": (first.network or data).preprocessing.saved(),
    }

    def run(progress: Progress) -> Crafted:
        if attack is None:
            access = first.predictor if method.needs == "scores" else first.attacked_by(method)
            chips = labelled_for(first, data.chips(data.train))
            return method.build(access, chips, threat, seed=seed, progress=progress, **options)
        model = tuple(target.searched for target in targets) if targets[1:] else first.searched
        if first.detects:
            scenes = data.train.load().relabelled(first.classes)
            return craft_on_scenes(attack, model, scenes, threat, settings, seed, progress)
        chips = labelled_for(first, data.chips(data.train))
        # A user's attack may change the form of its state, which a compiled loop would refuse.
        together = 1 if on_cpu() or method.plugin else _STEPS_PER_CALL
        sides = first.shape[:2]
        clean = None if targets[1:] or settings.chips else [first.training_logits]
        return craft(attack, model, chips, threat, settings, seed, sides, progress, together, clean)

    def make(folder: Path, progress: Progress) -> None:
        made = run(progress)
        outcome = {
            "steps": made.steps,
            "moved": made.moved,
            "warning": made.warning,
            "fooled_in_crafting": made.fooled,
        }
        perturbations.save(Perturbation(made.delta, meta | outcome), folder / _FILE)

    chips = min(settings.chips or data.train.size, data.train.size)
    seen = count_steps(attack, settings, chips) * settings.batch if attack else chips
    size = first.enlarged or first.shape[:2]
    return Job(
        "craft",
        f"{method.name} on {', '.join(names)}, {show_eps(threat.eps)}, seed {seed}",
        {
            "meta": meta,
            "attack": attack_settings(method, threat, first),
            "shape": first.shape,
            "data": data.train.digest,
        },
        make,
        ("attacks",),
        (*[model.job for model in targets], *data.train.needs),
        {net: n for m in targets for net, n in m.passes(seen * method.passes + 2 * chips).items()},
        one_device=bool(attack and attack.replicated),
        widest=worth_sharing(settings.batch, size) if attack and not attack.replicated else 1,
        calls_back=any(model.calls_back for model in targets),
    )


def attack_settings(method: Method, threat: Threat, model: OpenModel) -> list[Any]:
    """All that fixes an attack, for a job's key."""
    code = _plugin_code(method, threat, model) if method.plugin else ""
    precision = model.precision if method.needs == "gradients" else "float32"
    return [method.name, method.options, method.crafting, code, precision]


@lru_cache(maxsize=64)
def _plugin_code(method: Method, threat: Threat, model: OpenModel) -> str:
    network = model.network  # it may not be trained yet, and only its shapes matter
    outline = network.bind(network.shapes(), model.classes) if network else model.unfrozen
    if network and network.frozen:
        outline = model.model
    return plugin_code(method, threat, outline, model.shape)


def crafted(job: Job, store: Store) -> Perturbation:
    """Read what a crafting job made."""
    return perturbations.load(store.run(job) / _FILE)


def as_files(jobs: Iterable[Job], store: Store) -> dict[str, bytes]:
    """The files under `perturbations/`. An attack that failed leaves none."""
    files = {}
    for made in (crafted(job, store) for job in jobs):
        meta = made.meta
        parts = meta["attack"], *meta["substitutes"], meta["norm"], show_eps(meta["eps"])
        if meta["moved"]:
            name = file_name(*parts, f"seed{meta['seed']}")
            files[f"perturbations/{name}.npz"] = perturbations.encode(made)
    return files


def labelled_for(model: OpenModel, chips: Chips) -> Chips:
    """Give chips a model's own labels. Where it has none for them, its answers stand in."""
    if model.knows_labels:
        return chips.relabelled(model.classes)
    (logits,) = evaluate.scores([model.predictor], chips.images)
    return replace(chips, labels=np.argmax(logits, -1), classes=model.classes)
