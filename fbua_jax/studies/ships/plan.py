"""The trials of the ship study, and the detectors that it trains for them."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fbua_jax.attacks import Method
from fbua_jax.core.threat import Threat
from fbua_jax.core.types import Progress
from fbua_jax.data import Scenes
from fbua_jax.data.scenes import fold
from fbua_jax.errors import require
from fbua_jax.jobs import detection
from fbua_jax.jobs.datasets import Data, Split
from fbua_jax.jobs.detectors import backbone_of
from fbua_jax.jobs.engine import Engine
from fbua_jax.jobs.models import OpenModel
from fbua_jax.jobs.store import Arrays
from fbua_jax.jobs.training import VICTIM_SEED, trained, trained_further
from fbua_jax.jobs.trials import Trial, series
from fbua_jax.presets import ShipPreset
from fbua_jax.report.results import CLEAN

PAPERS_THREE = "gaussian", "fgsm", "noe"


class Fold(NamedTuple):
    detector: OpenModel
    train: Split
    test: Split
    held_out: Split
    sample: Split  # of `held_out`


@dataclass(frozen=True, eq=False)
class Plan:
    preset: ShipPreset  # with the user's choices in place of its own
    engine: Engine
    eps: tuple[float, ...]
    methods: dict[str, Method]
    files: dict[Method, float]  # each with the budget at which it is scored
    victims: tuple[OpenModel, ...]  # the first is swept, defended and trained on folds
    substitutes: tuple[OpenModel, ...]
    backbone: str | None = None  # `--backbone`, for the folds
    _defended: dict[tuple, OpenModel] = field(default_factory=dict)

    @property
    def data(self) -> Data:
        return self.victims[0].data

    @cached_property
    def sample(self) -> Split:
        return self._sampled(self.data.test)

    @property
    def defences(self) -> list[str]:
        """What further training mixes in: nothing, the paper's three, and the user's own."""
        chosen = map(self.methods.__getitem__, self.preset.attacks)
        return [CLEAN, *PAPERS_THREE, *[m.name for m in chosen if m.plugin and not m.is_crafted]]

    def series(
        self,
        victim: OpenModel,
        split: Split,
        attack: str,
        eps: float | None = None,
        substitute: OpenModel | None = None,
    ) -> list[Trial]:
        """Trials that differ only in their seed."""
        if attack == CLEAN:
            return [Trial((victim,), split)]
        threat = Threat(self.eps[0] if eps is None else eps, "l2")
        return series((victim,), split, self.methods[attack], threat, self.preset.seeds, substitute)

    @cached_property
    def folds(self) -> list[Fold]:
        return [self._fold(number) for number in range(self.preset.folds)]

    def defended(self, base: OpenModel, split: Split, attack: str) -> OpenModel:
        """Plan to train `base` further on the scenes and one attacked copy of each, made once."""
        if (key := (base, split, attack)) not in self._defended:
            store = self.engine.store
            copying = self.engine.job(self.series(*key)[0], _copies, "attack")

            def mixed() -> Scenes:
                scenes, images = split.load(), store.arrays(copying)
                copies = [replace(s, image=images[str(row)]) for row, s in enumerate(scenes.items)]
                return scenes.joined(replace(scenes, items=tuple(copies)))

            both = Split(split.dataset, mixed, 2 * split.size, split.digest, (copying,))
            recipe, seed = self.preset.tuning, self.preset.seeds[0]
            defence = "clean" if attack == CLEAN else attack
            self._defended[key] = trained_further(base, both, recipe, seed, store, defence)
        return self._defended[key]

    def _sampled(self, split: Split) -> Split:
        if self.preset.sample is None or self.preset.sample >= split.size:
            return split
        scenes = split.load().sample(self.preset.sample)
        return split.holding(scenes, part=f"{split.part} sample".strip(), fold=split.fold)

    def _fold(self, number: int) -> Fold:
        data, network, precision = self.data, self.victims[0].network, self.victims[0].precision
        assert network
        parts = fold(data.train.load().joined(data.test.load()), number)
        require(
            all(len(part.boxes) for part in parts),
            f"'{data.name}' has too few images for a 40/20/40 split. Choose the other studies: "
            "--study attacks budgets defence.",
        )
        named = zip(parts, ("train 40%", "test 20%", "held-out 40%"), strict=True)
        train, test, held_out = (data.test.holding(s, part=name, fold=number) for s, name in named)
        detector = trained(
            network.architecture,
            replace(data, name=f"{data.name}, fold {number}", training=train),
            replace(self.preset.recipe, epochs=self.preset.fold_epochs, precision=precision),
            VICTIM_SEED,
            self.engine.store,
            preprocessing=network.preprocessing,
            backbone=backbone_of(network.architecture, self.backbone),
            **dict(network.options),
        )
        return Fold(detector, train, test, held_out, self._sampled(held_out))


def _copies(engine: Engine, trial: Trial, progress: Progress) -> Arrays:
    scenes = detection.attacked(trial, engine.change(trial, trial.victim.shape), progress)
    return {str(row): np.float16(scene.image) for row, scene in enumerate(scenes.items)}
