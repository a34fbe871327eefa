"""The trials of the transfer study. Each is one perturbation, scored on every victim."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from fbua_jax import attacks
from fbua_jax.attacks import Method
from fbua_jax.core.threat import Threat
from fbua_jax.core.types import Progress
from fbua_jax.errors import require
from fbua_jax.evaluate import metrics
from fbua_jax.jobs.datasets import Data, Split
from fbua_jax.jobs.engine import Engine
from fbua_jax.jobs.models import LIKELY_CAUSES, OpenModel
from fbua_jax.jobs.store import Arrays, Job, saving
from fbua_jax.jobs.trials import Trial, on_test_split, series
from fbua_jax.presets import Preset
from fbua_jax.settings import Norm

PER_CLASS = 100
type Series = list[Trial]  # trials that differ only in their seed


@dataclass(frozen=True, eq=False)
class Plan:
    preset: Preset  # with the user's choices in place of its own
    engine: Engine
    norm: Norm
    eps: tuple[float, ...]
    methods: dict[str, Method]
    files: dict[Method, float]  # each with the budget at which it is scored
    victims: tuple[OpenModel, ...]
    substitutes: tuple[OpenModel, ...]
    pinned: tuple[str, ...] | None  # the ids of `--subset`

    @property
    def data(self) -> Data:
        return self.victims[0].data

    @cached_property
    def on_substitutes(self) -> Plan:
        """The same plan, with the substitutes in the victims' place."""
        return replace(self, victims=self.substitutes, pinned=None)

    def trials(
        self, method: Method, eps: float, seeds: Iterable[int], substitute: OpenModel | None = None
    ) -> Series:
        return series(self.victims, self.subset, method, Threat(eps, self.norm), seeds, substitute)

    def attack_trials(self, attack: str, substitute: OpenModel, eps: float) -> Series:
        return self.trials(self.methods[attack], eps, self._seeds(eps), substitute)

    def control_trials(self, name: str, eps: float) -> Series:
        seeds = self._seeds(eps) if self.preset.draws is None else range(self.preset.draws)
        return self.trials(attacks.find(name), eps, seeds)

    def file_trials(self, eps: float) -> list[Series]:
        return [self.trials(file, eps, ()) for file, budget in self.files.items() if budget == eps]

    def focus_trials(self, eps: float) -> list[Series]:
        """The perturbations that are studied further, each with its seeds."""
        named = {model.name: model for model in self.substitutes}
        crafts = [self.attack_trials(attack, named[on], eps) for attack, on in self.preset.focus]
        return crafts + self.file_trials(eps)

    def test_answers(self) -> np.ndarray:
        """[victims, chips]: the answers on the whole clean test split."""
        return np.array([self.engine.arrays(on_test_split(v))["predictions"] for v in self.victims])

    @cached_property
    def subset(self) -> Split:
        """The test chips on which fooling is counted, which a job chooses."""
        test, store = self.data.test, self.engine.store
        settings = {"data": test.digest, "pinned": self.pinned, "any": self._are_substitutes}
        needs = *[self.engine.job(on_test_split(victim)) for victim in self.victims], *test.needs
        job = Job(
            "choose",
            f"chips of {test.dataset}",
            settings,
            saving(self._choose),
            ("evaluate",),
            needs,
        )
        load = cache(lambda: test.load().take(store.arrays(job)["rows"]))
        size = min(test.size, PER_CLASS * len(self.data.classes))
        return Split(test.dataset, load, size, test.digest, (job, *test.needs))

    @property
    def _are_substitutes(self) -> bool:
        return self.victims is self.substitutes

    def _choose(self, progress: Progress) -> Arrays:
        chips = self.data.test.load()
        right = self.test_answers() == chips.labels
        if self.pinned:
            rows = np.flatnonzero(np.isin(chips.ids, self.pinned))
        else:
            # Substitutes need share no chips: one that failed to learn must not stop the study.
            eligible = right.any(0) if self._are_substitutes else right.all(0)
            rows = metrics.balanced_subset(chips.labels, eligible, PER_CLASS)
        pairs = zip(self.victims, right.mean(1), strict=True)
        require(
            right[:, rows].any(),
            "No test chip is left that the victims get right, so there is no fooling ratio "
            f"(accuracy: {', '.join(f'{v.name} {share:.1%}' for v, share in pairs)}). "
            + LIKELY_CAUSES,
        )
        return {"rows": rows}

    def _seeds(self, eps: float) -> tuple[int, ...]:
        seeds = self.preset.seeds
        return seeds if eps in self.eps else seeds[: self.preset.sweep_seeds]
