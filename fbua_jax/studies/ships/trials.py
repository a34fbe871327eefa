"""A trial is one detector on some scenes under one attack. Here is how it is scored."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fbua_jax.core.types import Progress, silent
from fbua_jax.data import Scenes
from fbua_jax.evaluate import detect
from fbua_jax.evaluate.detection_metrics import SIZES, Measures, measure, summarised
from fbua_jax.evaluate.metrics import Rate
from fbua_jax.jobs.store import Arrays
from fbua_jax.report.results import CLEAN, Row
from fbua_jax.studies.sources import Source
from fbua_jax.studies.subjects import Subject

WITHOUT_DUPLICATES = "without duplicates"
EXAMPLES = 4
_LEARNED = 0.3  # AP50
Rates = dict[tuple[str, str], Rate]  # by metric and condition


@dataclass(frozen=True, eq=False)
class Ground:
    """Scenes to score on."""

    dataset: str
    scenes: Scenes
    part: str = ""  # empty for the whole test split
    fold: int | None = None
    seen: tuple[int, ...] = ()  # rows that the training split holds too

    @property
    def examples(self) -> np.ndarray:
        """Rows to show: evenly spaced among those with ships, and so not picked by any result."""
        rows = np.flatnonzero([len(scene.boxes) for scene in self.scenes.items])
        return np.unique(rows[np.arange(1, 2 * EXAMPLES, 2) * len(rows) // (2 * EXAMPLES)])


def whole_test_split(source: Source[Scenes]) -> Ground:
    trained_on, test = {scene.content for scene in source.train.load().items}, source.test.load()
    seen = [row for row, scene in enumerate(test.items) if scene.content in trained_on]
    return Ground(source.name, test, seen=tuple(seen) if len(seen) < len(test) else ())


@dataclass(frozen=True)
class Trial:
    victim: Subject
    ground: Ground
    attack: str = CLEAN  # an attack, a control or the stem of a file
    eps: float | None = None
    seed: int | None = None
    substitute: Subject | None = None  # what the attack is made against, if not the victim

    @property
    def clean(self) -> "Trial":
        return Trial(self.victim, self.ground)

    @property
    def labels(self) -> dict[str, Any]:
        """Its columns in `results.csv`."""
        return {
            "dataset": self.ground.dataset,
            "attack": self.attack,
            "substitute": self.substitute.name if self.substitute else "",
            "victim": self.victim.name,
            "defence": self.victim.defence,
            "norm": "" if self.eps is None else "l2",
            "eps": self.eps,
            "seed": self.seed,
            "fold": self.ground.fold,
            "condition": self.ground.part,
        }

    @property
    def title(self) -> str:
        return f"{self.attack} made on {self.substitute.name}" if self.substitute else self.attack


def score(trial: Trial, attacked: Scenes, progress: Progress = silent) -> Arrays:
    """Detections and measures. Boxes are in the files' own pixels, as COCO's sizes assume."""
    ground, scenes = trial.ground, trial.ground.scenes.relabelled(trial.victim.classes).items
    found = detect.detect(trial.victim.model, attacked, progress)
    found = np.array([s.in_file_pixels(own) for s, own in zip(scenes, found, strict=True)], "f4")
    truths = [scene.in_file_pixels(scene.boxes) for scene in scenes]
    pairs = zip(scenes, attacked.items, strict=True)
    arrays = {
        "detections": found,
        "rms": np.array([np.sqrt(np.mean((new.image - old.image) ** 2)) for old, new in pairs]),
    }
    every = np.arange(len(scenes))
    views = {"": every} | (
        {WITHOUT_DUPLICATES: np.delete(every, ground.seen)} if ground.seen else {}
    )
    for view, rows in views.items():
        measures = measure([truths[r] for r in rows], [found[r][found[r, :, 5] > 0] for r in rows])
        arrays |= {f"{name}{view}": array for name, array in measures._asdict().items()}
    if not ground.part:
        arrays |= {
            f"example{row}": attacked.items[row].image.astype(np.float16) for row in ground.examples
        }
    return arrays


def measures_in(arrays: Arrays, view: str = "") -> Measures:
    return Measures(*[arrays[f"{name}{view}"] for name in Measures._fields])


def figures(trial: Trial, arrays: Arrays, clean: Arrays) -> Rates:
    found: dict[tuple[str, str], Rate | None] = {}
    for view in ["", WITHOUT_DUPLICATES][: 1 + bool(trial.ground.seen)]:
        own = measures_in(arrays, view)
        for place, size in enumerate(SIZES[:1] if view else SIZES):
            found["ap50", view or size] = summarised(own.ap50[place], len(own.claims))
            found["ap", view or size] = summarised(own.ap[place], len(own.claims))
        found["precision", view], found["recall", view] = own.precision(), own.recall()
        if trial.attack != CLEAN:
            found["success", view] = own.success(measures_in(clean, view))
    if trial.attack != CLEAN:
        used, mean = arrays["rms"], float(arrays["rms"].mean())
        half = 1.96 * float(used.std()) / len(used) ** 0.5
        found["rms", ""] = Rate(mean, max(mean - half, 0), mean + half, len(used))
    return {key: rate for key, rate in found.items() if rate}


def rows(study: str, trial: Trial, rates: Rates, mark: str = "") -> list[Row]:
    def row(metric: str, condition: str, rate: Rate) -> Row:
        conditions = ", ".join(filter(None, [trial.ground.part, condition, mark]))
        labels: dict[str, Any] = trial.labels | {"condition": conditions}
        return Row(study=study, metric=metric, rate=rate, **labels)

    return [row(*key, rate) for key, rate in rates.items()]


def sentence(trial: Trial, rates: Rates) -> str:
    ap50, without = rates["ap50", ""], rates.get(("ap50", WITHOUT_DUPLICATES))
    text = (
        f"{trial.victim.name}: AP50 {ap50.value:.1%} on {ap50.n:,} clean held-out scenes of "
        f"{trial.ground.dataset} (95% interval {ap50.low:.1%} to {ap50.high:.1%})"
    )
    if without:
        text += f", and {without.value:.1%} without the {len(trial.ground.seen)} that it trained on"
    return f"{text}."


def warning(trial: Trial, rates: Rates) -> str | None:
    if ("ap50", "") not in rates or rates["ap50", ""].value >= _LEARNED:
        return None
    return (
        f"{trial.victim.name}, trained on {trial.victim.trained_on}, finds few ships: AP50 "
        f"{rates['ap50', ''].value:.1%} on clean scenes. Likely causes: too few epochs, ships "
        "too small for --size, scaling (--scale), or labels that do not fit the images."
    )


def sampled(ground: Ground, count: int | None) -> Ground:
    if count is None or count >= len(ground.scenes):
        return ground
    part = f"{ground.part} sample".strip()
    return replace(ground, scenes=ground.scenes.sample(count), part=part, seen=())
