"""The trials of an audit, by rung. What is made against a model sees only training chips."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fbua_jax import attacks
from fbua_jax.attacks import Method
from fbua_jax.attacks.query import check_queries
from fbua_jax.auditing.options import ACCESS, ATTACKED, AuditOptions, Rung
from fbua_jax.auditing.scene_attacks import AMOUNTS, scene_attack, scene_attacks
from fbua_jax.core.threat import Threat
from fbua_jax.data import Scenes
from fbua_jax.errors import require
from fbua_jax.evaluate.corruptions import CORRUPTIONS, SEVERITIES
from fbua_jax.evaluate.metrics import balanced_sample
from fbua_jax.jobs import arguments
from fbua_jax.jobs.cascade import in_turn
from fbua_jax.jobs.crafting import crafted
from fbua_jax.jobs.datasets import Split
from fbua_jax.jobs.engine import require_fit, unfit
from fbua_jax.jobs.models import OpenModel
from fbua_jax.jobs.runner import run_jobs
from fbua_jax.jobs.store import Store
from fbua_jax.jobs.substitutes import black_box_jobs, shared_store
from fbua_jax.jobs.trials import Trial, series
from fbua_jax.presets import PRESETS
from fbua_jax.settings import Effort, given

NO_BUDGET = Threat(0)  # of the natural rung


class _Amounts(NamedTuple):
    draws: int  # of each random control
    transferred: int  # perturbations made on the substitutes
    samples: dict[Rung, int]  # the chips of the rungs that are slow, unless they are asked for


_AMOUNTS: dict[Effort, _Amounts] = {
    "quick": _Amounts(1, 1, {"natural": 200, "per_image": 30, "certified": 50}),
    "standard": _Amounts(3, 2, {"natural": 1000, "per_image": 100, "certified": 200}),
    "thorough": _Amounts(10, 2, {"natural": 5000, "per_image": 500, "certified": 1000}),
}


@dataclass(frozen=True)
class Plan:
    """What the options ask for, before any model is trained or scored."""

    options: AuditOptions
    threats: list[Threat]  # smallest first
    usual: dict[Rung, list[Method]]  # the attacks of the rungs that run whole
    further: list[Method]  # of --attack
    files: dict[Method, float]  # with the least budget that each fits
    detects: bool = False

    def untested(self, model: OpenModel) -> dict[Rung, str]:
        """The rungs that were asked for but cannot run on a model, and why."""
        reasons = {rung: unfit(ms[0], model) for rung, ms in self.usual.items() if ms}
        if self.detects and "transfer" in self.usual and not self.files:
            reasons["transfer"] = "no --perturbation"
        return {rung: reason for rung, reason in reasons.items() if reason}

    @property
    def samples(self) -> dict[Rung, int]:
        """The most chips that a rung scores, where that is fewer than the others do."""
        options, named = self.options, self.options.by_name
        most = _AMOUNTS[options.effort].samples
        if self.detects:
            most, named = AMOUNTS[options.effort].samples, {*named, *map(rung_of, self.further)}
        sampled = [rung for rung in self.usual if rung in most and rung not in named]
        return {rung: most[rung] for rung in sampled if most[rung] < (options.limit or np.inf)}

    def trials(
        self,
        clean: Trial,
        samples: Mapping[Rung, Split],
        transferred: dict[Threat, dict[Method, int]],
    ) -> dict[tuple[Rung, Threat], list[Trial]]:
        """A model's trials, by rung and budget. A rung's usual ones come first."""
        usual = {r: ms for r, ms in self.usual.items() if r not in self.untested(clean.victim)}
        found: dict[tuple[Rung, Threat], list[Trial]] = {}

        def of(rung: Rung) -> list[Trial]:
            on = replace(clean, split=samples.get(rung, clean.split), seed=self.options.seed)
            return [replace(on, method=m, condition=m.condition) for m in usual.get(rung, ())]

        found["natural", NO_BUDGET] = of("natural")
        in_cascade = [] if self.detects else of("per_image")
        for threat in self.threats:
            trials = in_turn([replace(trial, threat=threat) for trial in in_cascade])
            made = transferred.get(threat, {}).items()
            trials += [replace(clean, method=m, threat=threat, seed=seed) for m, seed in made]
            taken = [trial.method for trial in in_cascade]
            every = [*[m for rung in ATTACKED for m in usual.get(rung, ())], *self.further]
            named = {method.name: method for method in every if method not in taken}
            fitting = [file for file, least in self.files.items() if least <= threat.eps]
            for method in (*named.values(), *fitting):
                split = samples.get(rung_of(method)) if self.detects else None
                seeds = self._seeds(method)
                trials += series(clean.victims, split or clean.split, method, threat, seeds)
            for rung in ATTACKED:
                found[rung, threat] = [trial for trial in trials if rung_of(trial.method) == rung]
        found |= {("certified", threat): of("certified") for threat in self.threats}
        return {key: trials for key, trials in found.items() if trials}

    def _seeds(self, method: Method) -> range:
        draws = _AMOUNTS[self.options.effort].draws if method.kind == "control" else 1
        return range(self.options.seed, self.options.seed + draws)

    def transferred(self, store: Store) -> dict[Threat, dict[Method, int]]:
        """Craft on simulated substitutes, once for all models. Gives each δ with its seed."""
        if "transfer" not in self.usual or self.detects:
            return {}
        store, first = shared_store() or store, self.options.seed
        seeds = range(first, first + _AMOUNTS[self.options.effort].transferred)
        jobs = black_box_jobs(self.threats, seeds, store, self.options.precision)
        run_jobs([job for each in jobs.values() for job in each], store)
        return {
            threat: {
                attacks.from_file(
                    meta["attack"], delta, "+".join(meta["substitutes"])
                ).with_options(seed=meta["seed"]): meta["seed"]
                for delta, meta in (crafted(job, store) for job in each)
            }
            for threat, each in jobs.items()
        }


def rung_of(method: Method) -> Rung:
    """The rung of an attack, from what it needs."""
    if method.needs == "scores":
        return "query"
    if method.is_crafted:
        return "white_box"
    rungs: dict[str, Rung] = {"control": "controls", "file": "transfer", "per_image": "per_image"}
    return rungs[method.kind]


def plan_audit(models: Sequence[OpenModel], options: AuditOptions) -> Plan:
    """Find the attacks and files that the options name, and refuse what cannot be done."""
    budgets = sorted(arguments.budgets(options.eps))
    detects = models[0].detects
    usual = scene_attacks(options) if detects else _usual_attacks(options)
    known = {method.name: method for methods in usual.values() for method in methods}
    further = []
    for method in map(attacks.find, dict.fromkeys(options.attack)):
        crafting = replace(PRESETS["cpu"].crafting_of(method.name), steps=options.steps)
        method = method if method.plugin else known.get(method.name, method)
        method = replace(method, crafting=crafting) if method.kind == "universal" else method
        further.append(scene_attack(method, options) if detects else method)
    files: dict[Method, float] = {}
    for model in models:
        if not detects:
            model.labels_in(model.data.classes)  # refuses classes that it lacks
        shapes = model.shape, (model.network or model.data.preprocessing).shape
        files = arguments.files(options.perturbation, budgets, options.norm, shapes)
        for method in further:
            require_fit(method, model)
    mine = [method.name for method in (*further, *files) if method.plugin or method.kind == "file"]
    arguments.require_distinct("attacks", [*known, *mine])
    for rung in ACCESS:
        require(
            rung in options.rungs or rung not in options.floors,
            f"--min-accuracy sets a floor for {rung}, which --only leaves out.",
        )
    threats = [Threat(eps, options.norm) for eps in budgets]
    # No substitute detector is trained, so that rung holds only the user's files.
    rungs = [r for r in options.rungs if r != "transfer" or not detects or r in options.by_name]
    return Plan(options, threats, {rung: usual[rung] for rung in rungs}, further, files, detects)


def _usual_attacks(options: AuditOptions) -> dict[Rung, list[Method]]:
    if options.queries is not None:
        check_queries(options.queries)
    find, effort = attacks.find, options.effort
    return {
        "natural": [attacks.corruption(name, n) for name in CORRUPTIONS for n in SEVERITIES],
        "controls": list(map(find, attacks.CONTROLS)),
        "transfer": [],
        "query": [find("query").with_options(effort=effort, **given(queries=options.queries))],
        "white_box": [find("white_box").with_options(effort=effort)],
        "per_image": list(map(find, attacks.AUTOATTACK)),
        "certified": [attacks.certificate(options.sigma, options.draws)],
    }


def scored_splits(models: Sequence[OpenModel], limit: int | None, seed: int) -> list[Split]:
    """For each model, the chips that all of them hold out, or a sample of those.

    A smaller sample is part of a larger one.
    """
    tests = [model.data.test for model in models]
    ids = [test.load().ids for test in dict.fromkeys(tests)]
    if all(each == ids[0] for each in ids) and (limit or np.inf) >= len(ids[0]):
        return tests
    shared = _with_ids(tests[0], set(ids[0]).intersection(*ids))
    kept = set(sample_of(shared, limit, seed).load().ids)
    return [_with_ids(test, kept) for test in tests]


def sample_of(split: Split, limit: int | None, seed: int) -> Split:
    """Up to `limit` images at random: chips evenly by class, and scenes with at least one ship."""
    images = split.load()
    if (limit or np.inf) >= len(images):
        return split
    assert limit
    if not isinstance(images, Scenes):
        return split.holding(images.take(balanced_sample(images.labels, limit, seed)))
    order = np.random.default_rng(seed).permutation(len(images))
    first = next((row for row in order if len(images.items[row].boxes)), order[0])
    return split.holding(
        images.take(np.sort([first, *order[order != first]][:limit])), part=split.part
    )


def _with_ids(split: Split, ids: set[str]) -> Split:
    images = split.load()
    return split.holding(images.take(np.flatnonzero([name in ids for name in images.ids])))
