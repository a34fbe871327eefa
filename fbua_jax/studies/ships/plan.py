"""The jobs of the ship study. Studies that ask for the same thing share one job."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fbua_jax import attacks, models, train
from fbua_jax.core.plugins import is_plugin, resolve
from fbua_jax.core.threat import Threat
from fbua_jax.core.types import PerImage, Progress
from fbua_jax.data import Scenes
from fbua_jax.data.scenes import fold
from fbua_jax.errors import require
from fbua_jax.evaluate import detect
from fbua_jax.jobs.store import SCRATCH, Arrays, Job, saving
from fbua_jax.report.results import CLEAN
from fbua_jax.settings import show_eps
from fbua_jax.studies import subjects
from fbua_jax.studies.aim import Aim
from fbua_jax.studies.crafting import attack_version, crafted, crafting_job
from fbua_jax.studies.ships import trials
from fbua_jax.studies.ships.setup import VICTIM_SEED, Setup
from fbua_jax.studies.ships.trials import Ground, Trial
from fbua_jax.studies.sources import in_memory
from fbua_jax.studies.subjects import Subject

PAPERS_THREE = "gaussian", "fgsm", "noe"
_GRADIENT_PASSES = {"fgsm": 3, "bim": 30, "pgd": 30, "mi_fgsm": 30}


class Fold(NamedTuple):
    detector: Subject
    train: Ground
    test: Ground
    held_out: Ground
    sample: Ground  # of `held_out`


class Plan:
    def __init__(self, setup: Setup) -> None:
        self.setup, preset = setup, setup.preset
        self.train = Ground(setup.data.name, setup.data.train.load(), "train")
        self.test = trials.whole_test_split(setup.data)
        self.sample = trials.sampled(self.test, preset.sample)
        self.crafts: dict[tuple, Job] = {}
        self._per_image: dict[str, PerImage] = {
            **{name: attacks.noise(name) for name in attacks.CONTROLS},
            **{name: getattr(attacks, name)() for name in _GRADIENT_PASSES},
            "noe": attacks.noe(preset.rounds, preset.candidates, whole_budget=True),
        }
        self.score_job, self.fold = cache(self._score_job), cache(self._fold)
        self.defended = cache(self._defended)

    @property
    def defences(self) -> list[str]:
        """What further training mixes in: nothing, the paper's three, and the user's own."""
        own = [n for n in self.setup.preset.attacks if is_plugin(n) and attacks.is_per_image(n)]
        return [CLEAN, *PAPERS_THREE, *own]

    def series(
        self,
        victim: Subject,
        ground: Ground,
        attack: str,
        eps: float | None = None,
        substitute: Subject | None = None,
    ) -> list[Trial]:
        """Trials that differ only in their seed."""
        if attack == CLEAN:
            return [Trial(victim, ground)]
        fixed = attack in (*attacks.OFFSETS, *_GRADIENT_PASSES.keys() - {"pgd"}, *self.setup.files)
        seeds: Sequence[int | None] = [None] if fixed else self.setup.preset.seeds
        eps = self.setup.eps[0] if eps is None else eps
        return [Trial(victim, ground, attack, eps, seed, substitute) for seed in seeds]

    def is_universal(self, attack: str) -> bool:
        return attack == "df_uap" or (is_plugin(attack) and not attacks.is_per_image(attack))

    def origin(self, trial: Trial) -> tuple[Job, ...]:
        """The job that crafts a trial's universal δ, on training scenes."""
        if not self.is_universal(trial.attack):
            return ()
        setup, subject = self.setup, trial.substitute or trial.victim
        if (key := (trial.attack, subject, trial.eps, trial.seed)) not in self.crafts:
            source = (trial.substitute and setup.substitute_data) or setup.data
            how = Threat(trial.eps or 0), setup.preset.crafting, trial.seed or 0, setup.preset.size
            self.crafts[key] = crafting_job(Aim(trial.attack), [subject], source, *how)
        return (self.crafts[key],)

    def _attacked(self, trial: Trial, progress: Progress) -> Scenes:
        subject, name = trial.substitute or trial.victim, trial.attack
        scenes = trial.ground.scenes.relabelled(subject.classes)
        if name == CLEAN:
            return scenes
        if name in self.setup.files:
            change = detect.adding(self.setup.files[name].delta)
        elif origin := self.origin(trial):
            change = detect.adding(crafted(origin[0], self.setup.store).delta)
        else:
            attack = resolve("attack", name, self._per_image)
            change = detect.attacking(attack, subject.model, trial.eps or 0, trial.seed or 0)
        return detect.changed(scenes, change, progress)

    def _job(self, kind: str, trial: Trial, make: Any) -> Job:
        preset, subject, name = self.setup.preset, trial.substitute or trial.victim, trial.attack
        file, ground = self.setup.files.get(name), trial.ground
        settings = {
            "attack": [name, trial.eps, trial.seed],
            "noe": [preset.rounds, preset.candidates] if name == "noe" else None,
            "file": file and hashlib.sha256(file.delta.tobytes()).hexdigest(),
            "data": [ground.scenes.digest, ground.seen, not ground.part],
            "version": [detect.VERSION, attack_version(name, Threat(), subject, preset.size)],
        }
        seed = "" if trial.seed is None else f"seed {trial.seed}"
        whose = f"{trial.victim.defence}-trained" if trial.victim.defence else ""
        place = ground.part if ground.fold is None else f"fold {ground.fold} {ground.part}"
        parts = (
            trial.title,
            trial.eps and show_eps(trial.eps),
            seed,
            whose,
            trial.victim.name,
            place,
        )
        each = preset.rounds * preset.candidates if name == "noe" else _GRADIENT_PASSES.get(name, 0)
        needs = trial.victim.job, subject.job, *self.origin(trial)
        passes = {subject.network: (1 + each) * len(ground.scenes)}
        return Job(kind, ", ".join(map(str, filter(None, parts))), settings, make, needs, passes)

    def _score_job(self, trial: Trial) -> Job:
        def score(progress: Progress) -> Arrays:
            return trials.score(trial, self._attacked(trial, progress))

        return self._job("score", trial, saving(score))

    def _fold(self, number: int) -> Fold:
        data, preset, victim = self.setup.data, self.setup.preset, self.setup.victims[0]
        parts = fold(data.train.load().joined(data.test.load()), number)
        require(
            all(len(part.boxes) for part in parts),
            f"'{data.name}' has too few images for a 40/20/40 split. Choose the other studies: "
            "--study attacks budgets defence.",
        )
        named = zip(parts, ("train 40%", "test 20%", "held-out 40%"), strict=True)
        own, test, held_out = (Ground(data.name, part, name, number) for part, name in named)
        source = replace(data, name=f"{data.name}, fold {number}", train=in_memory(parts[0]))
        how = replace(preset.recipe, epochs=preset.fold_epochs), preset.size, VICTIM_SEED
        name, options = victim.network.architecture, dict(victim.network.options)
        detector = subjects.trained(name, source, *how, self.setup.store, **options)
        return Fold(detector, own, test, held_out, trials.sampled(held_out, preset.sample))

    def _defended(self, base: Subject, ground: Ground, attack: str) -> Subject:
        """`base`, trained further on the scenes and one attacked copy of each, made once."""
        store, recipe, seed = self.setup.store, self.setup.preset.tuning, self.setup.preset.seeds[0]
        trial, scenes = self.series(base, ground, attack)[0], ground.scenes.relabelled(base.classes)
        defence = "clean" if attack == CLEAN else attack

        def copy(progress: Progress) -> Arrays:
            copies = enumerate(self._attacked(trial, progress).items)
            return {str(row): np.float16(scene.image) for row, scene in copies}

        def make(folder: Path, progress: Progress) -> None:
            images = store.arrays(copying)
            copies = [replace(s, image=images[str(row)]) for row, s in enumerate(scenes.items)]
            mixed = scenes.joined(replace(scenes, items=tuple(copies)))
            model = train.train(base.unfrozen(), mixed, recipe, seed, folder / SCRATCH, progress)
            training = {"data": base.trained_on, "seed": seed, "defence": defence, **asdict(recipe)}
            models.save(model, folder, training)

        copying = self._job("attack", trial, saving(copy))
        settings = {"recipe": recipe, "seed": seed, "data": scenes.digest, "version": train.VERSION}
        label = f"{base.name} on {base.trained_on}, with {defence} copies"
        passes = subjects.training_passes(base.network, recipe, 2 * len(scenes))
        job = Job("tune", label, settings, make, (base.job, copying), passes, solitary=True)
        return replace(base, job=job, defence=defence)
