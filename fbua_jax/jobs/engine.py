"""The engine: it turns trials into jobs, and reads their results back."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from fbua_jax import attacks
from fbua_jax.attacks import Method
from fbua_jax.core.threat import Threat
from fbua_jax.core.types import Progress, Shape
from fbua_jax.errors import require
from fbua_jax.evaluate import classify
from fbua_jax.evaluate.loop import Change
from fbua_jax.evaluate.metrics import Rates
from fbua_jax.jobs import cascade
from fbua_jax.jobs.certification import certificates
from fbua_jax.jobs.classification import CLASSIFICATION
from fbua_jax.jobs.crafting import as_files, attack_settings, crafted, crafting_job
from fbua_jax.jobs.detection import DETECTION
from fbua_jax.jobs.models import OpenModel
from fbua_jax.jobs.runner import run_jobs
from fbua_jax.jobs.store import Arrays, Job, Store, saving
from fbua_jax.jobs.task import Task
from fbua_jax.jobs.trials import Trial
from fbua_jax.report.results import FAILED, Row

type Compute = Callable[[Engine, Trial, Progress], Arrays]


def task_of(trial: Trial) -> Task:
    return DETECTION if trial.victim.detects else CLASSIFICATION


def unfit(method: Method, model: OpenModel) -> str:
    """Why an attack cannot be made against a model; empty if it can."""
    if model.detects and not method.detectors:
        return "it attacks only classifiers"
    if not (model.detects or method.classifiers):
        return "it attacks only detectors"
    if method.needs in ("model", "gradients") and model.no_gradient:
        return f"no gradients: {model.no_gradient}"
    return "no training images" if method.is_crafted and not model.data.training else ""


def require_fit(method: Method, model: OpenModel) -> None:
    reason = unfit(method, model)
    require(not reason, f"{method.name} cannot be made against {model.name}: {reason}.")


class Engine:
    """Plans and reads trials. Those that ask for the same thing share one job."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.read: dict[Trial, list[Arrays]] = {}
        self.crafts: dict[tuple, Job] = {}
        self.job, self.rates = cache(self._job), cache(self._rates)
        self.perturbation = cache(partial(crafted, store=store))

    def jobs(self, trials: Iterable[Trial]) -> list[Job]:
        """The jobs that score the trials, and their victims on clean images."""
        return [self.job(each) for trial in trials for each in (trial.clean, trial)]

    def run(self, trials: Iterable[Trial]) -> None:
        run_jobs(self.jobs(trials), self.store)

    def crafting(self, trial: Trial) -> tuple[Job, ...]:
        """The job that crafts a trial's δ, if it needs one."""
        if not trial.method.is_crafted:
            return ()
        key = trial.method, (trial.target,), self._threat(trial), trial.seed or 0
        if key not in self.crafts:
            self.crafts[key] = crafting_job(*key)
        return (self.crafts[key],)

    def delta(self, trial: Trial, shape: Shape) -> np.ndarray | None:
        """What a trial adds to every image of that shape, if it is universal."""
        made = [self.perturbation(job).delta for job in self.crafting(trial)]
        return task_of(trial).delta(trial, made[0] if made else trial.method.delta, shape)

    def change(self, trial: Trial, shape: Shape) -> Change:
        """How a trial changes images of that shape."""
        if trial.method.kind == "corruption":
            severity = dict(trial.method.options)["severity"]
            return task_of(trial).corrupting(trial.attack, severity, trial.seed or 0)
        if trial.after:
            threat, model = self._threat(trial), trial.victim.attacked_by(trial.method)
            attack = classify.attacking(
                trial.method.built(threat), model, threat, trial.seed or 0, exact=True
            )
            return cascade.only_on(cascade.still_right(trial, self.arrays(trial.after)), attack)
        delta = self.delta(trial, shape)
        if delta is not None or trial.method.kind == "clean":
            return task_of(trial).adding(trial, delta)
        return self._attacking(trial, trial.method)

    def arrays(self, trial: Trial, victim: int = 0) -> Arrays:
        """What scoring left for one of a trial's victims."""
        if trial not in self.read:
            by_victim: list[Arrays] = [{} for _ in trial.victims]
            for key, array in self.store.arrays(self.job(trial)).items():
                number, _, name = key.partition(" ")
                by_victim[int(number)][name] = array
            self.read[trial] = by_victim  # only when whole, as jobs run side by side
        return self.read[trial][victim]

    def failed(self, trial: Trial) -> bool:
        """Whether the attack found nothing to follow, so that its figure shows nothing."""
        if trial.eps and trial.method.kind == "per_image":
            arrays = self.arrays(trial)
            return not (arrays["changed"].any() and arrays["sloped"])
        made = [self.perturbation(job).meta["moved"] for job in self.crafting(trial)]
        return bool(trial.eps) and not all(made)

    def rows(
        self, study: str, trial: Trial, place: int = 0, rates: Rates | None = None, **columns: Any
    ) -> list[Row]:
        """Rows of `results.csv` for figures of the victim at `place`; by default all of them."""
        shared, rows = trial.columns(place) | columns, []
        for (metric, view), rate in (self.rates(trial, place) if rates is None else rates).items():
            parts = shared["condition"], view, FAILED * self.failed(trial)
            row = Row(study=study, metric=metric, rate=rate, **shared)
            rows.append(replace(row, condition=", ".join(filter(None, parts))))
        return rows

    def perturbation_files(self) -> dict[str, bytes]:
        return as_files(self.crafts.values(), self.store)

    def _rates(self, trial: Trial, victim: int = 0) -> Rates:
        arrays = self.arrays(trial, victim), self.arrays(trial.clean, victim)
        return task_of(trial).rates(trial, *arrays)

    def _threat(self, trial: Trial) -> Threat:
        """That with which its attack is built. One that is only for detectors knows every norm."""
        threat = trial.threat or Threat(0)
        return task_of(trial).attack_threat(threat) if trial.method.classifiers else threat

    def _attacking(self, trial: Trial, method: Method) -> Change:
        attack, threat = method.built(self._threat(trial)), trial.threat or Threat(0)
        model = trial.target.attacked_by(method)
        return task_of(trial).attacking(attack, model, threat, trial.seed or 0)

    def _score(self, trial: Trial, progress: Progress) -> Arrays:
        if trial.method.kind == "certificate":
            by_victim = [certificates(trial, progress)]
        else:
            by_victim = task_of(trial).score(trial, partial(self.change, trial), progress)
        earlier = self.arrays(trial.after) if trial.after else {}
        if earlier:
            by_victim = [cascade.carried_over(trial, by_victim[0], earlier)]
        shared = {}
        if "sloped" in earlier:
            shared["sloped"] = earlier["sloped"]
        elif trial.method.kind == "per_image":
            shared["sloped"] = np.array(
                trial.method.needs != "gradients" or self._has_gradient(trial)
            )
        return {
            f"{n} {name}": x
            for n, arrays in enumerate(by_victim)
            for name, x in (arrays | shared).items()
        }

    def _has_gradient(self, trial: Trial) -> bool:
        """Whether there is a gradient to trust. With none, FGSM moves nothing, though PGD does."""
        task = task_of(trial)
        batch = task.sample(trial)
        moves = (self._attacking(trial, attacks.find("fgsm"))(batch) != batch.images).any()
        return bool(moves and (trial.substitute or not task.misleads(trial)))

    def _job(self, trial: Trial, compute: Compute | None = None, kind: str = "score") -> Job:
        """The job that scores a trial, or that computes something else from it."""
        method, split = trial.method, trial.split
        require_fit(method, trial.target)
        settings = {
            "computes": compute and compute.__qualname__,
            "attack": attack_settings(method, self._threat(trial), trial.target),
            "trial": [trial.threat, trial.seed, trial.condition, bool(trial.substitute)],
            "data": [split.digest, split.seen, not split.part],
            "shapes": [victim.shape for victim in trial.victims],
        }
        if trial.victim.data.audited:
            settings["thresholds"] = [victim.threshold for victim in trial.victims]
        earlier = [self.job(trial.after)] if trial.after else []
        models = [model.job for model in (*trial.victims, trial.target)]
        passes = {net: n for v in trial.victims for net, n in v.passes(split.size).items()}
        if is_slow := method.kind in ("per_image", "certificate"):
            passes |= trial.target.passes((1 + method.passes) * split.size)
        return Job(
            "test" if trial == Trial(trial.victims, trial.victim.data.test) else kind,
            trial.label,
            settings,
            saving(partial(compute or Engine._score, self, trial)),
            ("attacks", "evaluate"),
            (*models, *self.crafting(trial), *split.needs, *earlier),
            passes,
            widest=None if is_slow else 1,
            calls_back=any(model.calls_back for model in (*trial.victims, trial.target)),
        )
