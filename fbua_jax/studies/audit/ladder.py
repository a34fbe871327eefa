"""The rungs of an audit, as jobs. What is made against the model sees only training chips."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fbua_jax import attacks, evaluate
from fbua_jax.attacks import white_box
from fbua_jax.attacks.crafting import Crafted
from fbua_jax.attacks.query import query_search
from fbua_jax.core.resizing import resize
from fbua_jax.core.threat import Threat
from fbua_jax.core.types import Batch, Model, PerImage, Progress
from fbua_jax.errors import require
from fbua_jax.evaluate.classify import Change
from fbua_jax.jobs.store import Arrays, Job, Store, saving
from fbua_jax.options import Rung
from fbua_jax.perturbations import Perturbation
from fbua_jax.report.results import CLEAN
from fbua_jax.studies import crafting, subjects
from fbua_jax.studies.audit.target import Target

VERSION = 2  # raise it when a rung would give another result
ACCESS: dict[Rung, str] = {
    "controls": "nothing",
    "transfer": "neither the model nor its data",
    "query": "the model's scores, and training chips",
    "white_box": "the model's weights, and training chips",
    "per_image": "the model's weights, and each chip itself",
}
_DRAWS = 3
_MASKED = 0.6  # of the side: a vehicle and most of its shadow


@dataclass(frozen=True, eq=False)
class Probe:
    """One way of changing the test chips, and the job that scores it."""

    rung: Rung | None
    attack: str
    job: Job
    delta: Callable[[], np.ndarray] | None = None  # if it is universal
    origin: Job | None = None  # the job that crafts it
    seed: int | None = None
    substitute: str = ""


class Ladder:
    def __init__(self, target: Target, threat: Threat, seed: int, store: Store) -> None:
        self.target, self.threat, self.seed, self.store = target, threat, seed, store
        self.side = target.source.preprocessing.crop
        self.clean = Probe(None, CLEAN, self._score("clean chips", {}, lambda: None))
        self.masked = Probe(None, CLEAN, self._score("masked chips", {}, lambda: _mask_target))

    def controls(self) -> list[Probe]:
        def probe(name: str, seed: int | None) -> Probe:
            def delta() -> np.ndarray:
                key, shape = jax.random.key(seed or 0), (self.side, self.side, 1)
                return np.asarray(attacks.control(name, key, shape, self.threat))

            return self._universal("controls", name, delta, seed=seed)

        seeds = range(self.seed, self.seed + _DRAWS)
        return [
            probe(name, seed)
            for name in attacks.CONTROLS
            for seed in ([None] if name in attacks.OFFSETS else seeds)
        ]

    def transferred(self, crafts: Sequence[Job], cache: Store) -> list[Probe]:
        """From jobs that are done. Those do not depend on the model, so they lie in `cache`."""
        made = [crafting.crafted(job, cache) for job in crafts]
        return [self.file(m.meta["attack"], m, m.meta["seed"], m.meta["substitutes"]) for m in made]

    def file(
        self,
        name: str,
        made: Perturbation,
        seed: int | None = None,
        substitutes: Sequence[str] = (),
    ) -> Probe:
        delta = np.asarray(self.threat.project(resize(made.delta, self.side)))
        mark, substitute = hashlib.sha256(delta.tobytes()).hexdigest(), "+".join(substitutes)
        return self._universal("transfer", name, lambda: delta, mark, None, seed, substitute)

    def query(self, queries: int) -> list[Probe]:
        def search(progress: Progress) -> Crafted:
            chips = self.target.train
            how = self.threat, queries, self.seed, progress
            return Crafted(*query_search(self.target.predict, chips.images, chips.labels, *how))

        return [self._crafted("query", search, queries=queries)]

    def white_box(self, model: Callable[[], Model]) -> list[Probe]:
        def search(progress: Progress) -> Crafted:
            chips = self.target.train
            (logits,) = evaluate.scores([self.target.predict], chips.images)
            right = logits.argmax(-1) == chips.labels
            require(right.any(), f"The model gets no training chip right. {subjects.LIKELY_CAUSES}")
            return white_box.strongest(model(), chips.take(right), self.threat, self.seed, progress)

        return [self._crafted("white_box", search, version=white_box.VERSION)]

    def per_image(self, model: Callable[[], Model]) -> list[Probe]:
        def probe(name: str, attack: PerImage) -> Probe:
            def change() -> Change:
                bound = evaluate.attacking(attack, jax.random.key(self.seed), self.threat.eps)
                run, labels = evaluate.runner(bound, model()), self.target.test.labels
                return lambda images, rows: run(Batch(images, labels[rows], ids=rows))

            job = self._score(name, {"threat": self.threat, "seed": self.seed}, change)
            return Probe("per_image", name, job, seed=self.seed)

        norm = self.threat.norm
        named = {"fgsm": attacks.fgsm(norm), "pgd": attacks.pgd(20, norm)}
        named |= {"ddn": attacks.ddn()} if norm == "l2" else {}
        return [probe(name, attack) for name, attack in named.items()]

    def _crafted(self, rung: Rung, search: Callable[[Progress], Crafted], **settings: Any) -> Probe:
        source = self.target.source
        meta = {
            **asdict(self.threat),
            "attack": rung,
            "substitutes": [self.target.title],
            "data": source.name,
            "seed": self.seed,
            "preprocessing": asdict(source.preprocessing),
        }

        def make(folder: Path, progress: Progress) -> None:
            crafting.keep(search(progress), meta, folder)

        settings |= {"meta": meta, "data": source.train.digest, "audit": [VERSION, attacks.VERSION]}
        needs = self.target.job, *source.train.needs
        origin = Job("craft", rung, settings, make, needs)

        def delta() -> np.ndarray:
            return crafting.crafted(origin, self.store).delta

        return self._universal(rung, rung, delta, origin=origin, seed=self.seed)

    def _universal(
        self,
        rung: Rung,
        name: str,
        delta: Callable[[], np.ndarray],
        mark: str = "",
        origin: Job | None = None,
        seed: int | None = None,
        substitute: str = "",
    ) -> Probe:
        settings = {"threat": self.threat, "seed": seed, "file": mark}
        job = self._score(name, settings, lambda: evaluate.adding(delta()), origin)
        return Probe(rung, name, job, delta, origin, seed, substitute)

    def _score(
        self,
        label: str,
        settings: dict[str, Any],
        change: Callable[[], Change | None],
        origin: Job | None = None,
    ) -> Job:
        target, source = self.target, self.target.source

        def score(progress: Progress) -> Arrays:
            own, differences = change(), []

            def watched(images: np.ndarray, rows: np.ndarray) -> np.ndarray:
                changed = own(images, rows) if own else images
                differences.append((changed != images).any())
                return changed

            (logits,) = evaluate.scores([target.predict], target.test.images, watched, progress)
            return {"predictions": logits.argmax(-1).astype(np.int32), "changed": any(differences)}

        settings = settings | {
            "audit": [VERSION, attacks.VERSION, evaluate.VERSION, label],
            "data": source.test.digest,
            "preprocessing": source.preprocessing,
        }
        needs = target.job, *source.test.needs, *filter(None, [origin])
        return Job("score", label, settings, saving(score), needs)


def _mask_target(images: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Fill the centre with clutter from the same chip's left edge."""
    side = images.shape[1]
    edge = max(round(side * (1 - _MASKED) / 2), 1)
    masked, centre = images.copy(), slice(edge, side - edge)
    clutter = np.pad(images[:, :, :edge], ((0, 0), (0, 0), (0, side - edge), (0, 0)), "symmetric")
    masked[:, centre, centre] = clutter[:, centre, centre]
    return masked
