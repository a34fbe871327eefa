"""`fbua craft`: one perturbation, in a file."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fbua_jax import attacks, evaluate, perturbations
from fbua_jax.attacks import Method
from fbua_jax.cli.options import Craft
from fbua_jax.cli.running import start_jax
from fbua_jax.core.devices import is_leader
from fbua_jax.core.threat import Threat
from fbua_jax.data.names import find_class
from fbua_jax.errors import require
from fbua_jax.evaluate.metrics import aimed_rates
from fbua_jax.jobs.crafting import crafted, crafting_job, labelled_for
from fbua_jax.jobs.datasets import open_chips
from fbua_jax.jobs.engine import require_fit
from fbua_jax.jobs.models import OpenModel, accuracy_warning
from fbua_jax.jobs.opening import open_classifiers
from fbua_jax.jobs.outputs import require_replaceable
from fbua_jax.jobs.runner import run_jobs
from fbua_jax.jobs.store import Store
from fbua_jax.jobs.substitutes import shared_store, substitutes
from fbua_jax.presets import PRESETS
from fbua_jax.settings import check_seed, parse_eps


def run(options: Craft) -> None:
    start_jax(options.hosts)
    threat, seed = Threat(parse_eps(options.eps), options.norm), check_seed(options.seed)
    _check_out(options.out)
    store = Store(options.store) if options.store else shared_store()
    require(store, "The cache folder cannot be written. Pass --store DIR.")
    assert store
    if options.model:
        targets = open_classifiers(options.model, options.data, options, store)
    else:
        targets = substitutes(open_chips(options.data, options, store), store, options.precision)
    method, data = _method(options, targets[0].classes), targets[0].data
    for model in targets:
        require_fit(method, model)
    job = crafting_job(method, targets, threat, seed)
    run_jobs([job, *data.test.needs], store)
    made = crafted(job, store)
    warning = made.meta["warning"] and f"{method.name} {made.meta['warning']}."
    require(made.meta["moved"], f"{warning} Nothing was written.")
    lines = [*data.notes, warning]
    for model in targets:
        lines += _held_out(replace(model, data=data), method, made.delta)
    if is_leader():
        perturbations.save(made, options.out)
        print(*filter(None, lines), f"Perturbation: {options.out}", sep="\n")


def _method(options: Craft, classes: tuple[str, ...]) -> Method:
    if options.move or options.target is not None:
        require(
            not options.attack, "--target and --move choose their own objective; drop --attack."
        )
        target = None if options.target is None else find_class(options.target, classes)
        method = attacks.aimed(target, [find_class(name, classes) for name in options.move])
    else:
        method = attacks.find(options.attack or "smooth_uap")
    require(method.is_crafted, f"{method.name} is not a universal attack, so it makes no file.")
    return replace(
        method, crafting=replace(PRESETS["cpu"].crafting_of(method.name), steps=options.steps)
    )


def _check_out(out: Path) -> None:
    require(out.suffix == ".npz", f"--out must be an .npz file, such as uap.npz; got {out}.")
    require_replaceable(out, out.exists() and "format" in perturbations.load(out).meta)


def _held_out(model: OpenModel, method: Method, delta: np.ndarray) -> list[str | None]:
    """Give white-box rates on the held-out chips that the model gets right."""
    chips = labelled_for(model, model.data.test.load())
    clean, attacked = (
        evaluate.scores([model.predictor], chips.images, change)[0].argmax(-1)
        for change in (None, evaluate.adding(delta))
    )
    right = clean == chips.labels
    rates = aimed_rates(chips.labels[right], attacked[right], chips.classes, **dict(method.options))
    lines: list[str | None] = [
        f"{model.name} from {model.trained_on}, white-box {', '.join(filter(None, what))}: "
        f"{rate.value:.1%} of {rate.n:,} held-out chips of {model.data.name}."
        for what, rate in rates.items()
    ]
    if not model.knows_labels:
        lines.append(
            f"{model.name} has other classes than the simulated chips, so its own clean answers "
            "were the labels. Pass --data to craft on its own data."
        )
    return [*lines, accuracy_warning(model.name, right.mean(), len(chips.classes))]
