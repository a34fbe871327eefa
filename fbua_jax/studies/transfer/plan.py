"""The jobs of the transfer study. Studies that ask for the same thing share one job."""

import hashlib
from collections.abc import Callable, Hashable
from dataclasses import asdict, replace

import numpy as np

from fbua_jax import attacks, evaluate
from fbua_jax.core.threat import Threat
from fbua_jax.core.types import Progress
from fbua_jax.data import Chips
from fbua_jax.errors import require
from fbua_jax.evaluate import metrics
from fbua_jax.jobs.store import Arrays, Job, saving
from fbua_jax.settings import show_eps
from fbua_jax.studies import subjects
from fbua_jax.studies.aim import Aim
from fbua_jax.studies.crafting import crafted, crafting_job
from fbua_jax.studies.sources import Source
from fbua_jax.studies.subjects import Subject
from fbua_jax.studies.transfer.setup import Setup
from fbua_jax.studies.transfer.trials import Trial, change_of, fitted

PER_CLASS = 100


class Plan:
    def __init__(self, setup: Setup, jobs: dict[Hashable, Job] | None = None) -> None:
        self.setup = setup
        self.victims = tuple(setup.victims.values())
        self.jobs = {} if jobs is None else jobs

    def on_substitutes(self) -> "Plan":
        """The same jobs, with the substitutes in the victims' place."""
        own = self.setup
        swapped = replace(
            own, victims=own.substitutes, victim_data=own.substitute_data, pinned=None
        )
        return Plan(swapped, self.jobs)

    @property
    def aims(self) -> dict[str, Aim]:
        """The first class is the target, and the last fifth of the classes are to move."""
        classes = self.setup.substitute_data.classes
        move = classes[-max(len(classes) // 5, 1) :]
        aims = Aim("targeted", target=classes[0]), Aim("discriminative", move=move)
        return {aim.attack: aim for aim in aims}

    def once(self, key: Hashable, build: Callable[[], Job]) -> Job:
        if key not in self.jobs:
            self.jobs[key] = build()
        return self.jobs[key]

    def threat(self, eps: float) -> Threat:
        return Threat(eps, self.setup.norm)

    def attack_trials(self, attack: str, substitute: str, eps: float) -> list[Trial]:
        return [Trial(attack, substitute, eps, seed) for seed in self._seeds(eps)]

    def control_trials(self, name: str, eps: float) -> list[Trial]:
        preset = self.setup.preset
        if name in attacks.OFFSETS:
            return [Trial(name, eps=eps)]
        seeds = self._seeds(eps) if preset.draws is None else range(preset.draws)
        return [Trial(name, eps=eps, seed=seed) for seed in seeds]

    def focus_trials(self, eps: float) -> list[list[Trial]]:
        """The perturbations that are studied further, each with its seeds."""
        crafts = [self.attack_trials(*pair, eps) for pair in self.setup.preset.focus]
        return crafts + self.file_trials(eps)

    def file_trials(self, eps: float) -> list[list[Trial]]:
        files = self.setup.files.items()
        return [[Trial(stem, eps=eps)] for stem, file in files if file.meta["eps"] == eps]

    def clean_job(self, subject: Subject, source: Source) -> Job:
        return self.once(("clean", subject), lambda: subjects.clean_job(subject, source))

    def clean_predictions(self, subject: Subject, source: Source) -> np.ndarray:
        return self.setup.store.arrays(self.clean_job(subject, source))["predictions"]

    def crafts(self) -> list[Job]:
        """The crafting jobs that the chosen studies have asked for."""
        return [job for job in self.jobs.values() if job.kind == "craft"]

    def origin(self, trial: Trial) -> tuple[Job, ...]:
        """The job that crafts a trial's δ. Controls and files need none."""
        if not trial.substitute:
            return ()

        def build() -> Job:
            setup, subject = self.setup, self.setup.substitutes[trial.substitute]
            aim, threat = self.aims.get(trial.attack, Aim(trial.attack)), self.threat(trial.eps)
            crafting = replace(setup.preset.crafting_of(aim.attack), steps=setup.steps)
            source, side = setup.substitute_data, setup.side_of(subject)
            return crafting_job(aim, [subject], source, threat, crafting, trial.seed or 0, side)

        return (self.once((trial.attack, trial.substitute, trial.eps, trial.seed), build),)

    def delta(self, trial: Trial, side: int) -> np.ndarray:
        made = [crafted(job, self.setup.store).delta for job in self.origin(trial)]
        return fitted(trial, made[0] if made else self._file(trial), self.threat(trial.eps), side)

    def subset_job(self) -> Job:
        """Choose the test chips on which fooling is counted."""
        data, pinned = self.setup.victim_data, self.setup.pinned
        are_substitutes = self.setup.victims is self.setup.substitutes
        needs = (*[self.clean_job(victim, data) for victim in self.victims], *data.test.needs)

        def choose(progress: Progress) -> Arrays:
            chips = data.test.load()
            answers = np.array([self.clean_predictions(victim, data) for victim in self.victims])
            right = answers == chips.labels
            if pinned:
                rows = np.flatnonzero(np.isin(chips.ids, pinned))
            else:
                # Substitutes need share no chips: one that failed to learn must not stop the study.
                eligible = right.any(0) if are_substitutes else right.all(0)
                rows = metrics.balanced_subset(chips.labels, eligible, PER_CLASS)
            pairs = zip(self.victims, right.mean(1), strict=True)
            require(
                right[:, rows].any(),
                "No test chip is left that the victims get right, so there is no fooling ratio "
                f"(accuracy: {', '.join(f'{v.name} {share:.1%}' for v, share in pairs)}). "
                + subjects.LIKELY_CAUSES,
            )
            return {"rows": rows}

        settings = {
            "data": data.test.digest,
            "pinned": pinned,
            "substitutes": are_substitutes,
            "version": evaluate.VERSION,
        }
        job = Job("choose", f"chips of {data.name}", settings, saving(choose), needs)
        return self.once(("subset", self.victims), lambda: job)

    def subset(self) -> Chips:
        return self.setup.victim_data.test.load().take(
            self.setup.store.arrays(self.subset_job())["rows"]
        )

    def trial_job(
        self, kind: str, trial: Trial, compute: Callable[[Progress], Arrays], chips: int
    ) -> Job:
        """A job that depends on a trial's δ, the victims and the subset, and runs `chips` each."""

        def build() -> Job:
            file = self._file(trial)
            settings = {
                "trial": asdict(trial),
                "norm": self.setup.norm,
                "file": None if file is None else hashlib.sha256(file.tobytes()).hexdigest(),
                "data": self.setup.victim_data.test.digest,
                "sides": [self.setup.side_of(victim) for victim in self.victims],
                "version": [evaluate.VERSION, attacks.VERSION],
            }
            models, data = [victim.job for victim in self.victims], self.setup.victim_data
            needs = (self.subset_job(), *self.origin(trial), *models, *data.test.needs)
            seed = "" if trial.seed is None else f"seed {trial.seed}"
            label = ", ".join(
                filter(None, [trial.title, show_eps(trial.eps), seed, trial.condition])
            )
            passes = {victim.network: chips for victim in self.victims}
            return Job(kind, label, settings, saving(compute), needs, passes)

        return self.once((kind, trial, self.victims), build)

    def score_job(self, trial: Trial) -> Job:
        data = self.setup.victim_data

        def score(progress: Progress) -> Arrays:
            images, predictions = self.subset().images, {}
            for side in sorted({self.setup.side_of(victim) for victim in self.victims}):
                group = [victim for victim in self.victims if self.setup.side_of(victim) == side]
                change = change_of(trial, self.delta(trial, side))
                logits = evaluate.scores([v.predictor for v in group], images, change, progress)
                for victim, own in zip(group, logits, strict=True):
                    predictions[victim] = victim.labels_in(data.classes)[own.argmax(-1)]
            return {"predictions": np.array([predictions[v] for v in self.victims], np.int32)}

        return self.trial_job(
            "score", trial, score, min(data.test.size, PER_CLASS * len(data.classes))
        )

    def _seeds(self, eps: float) -> tuple[int, ...]:
        preset = self.setup.preset
        return preset.seeds if eps in self.setup.eps else preset.seeds[: preset.sweep_seeds]

    def _file(self, trial: Trial) -> np.ndarray | None:
        file = None if trial.substitute else self.setup.files.get(trial.attack)
        return None if file is None else file.delta
