"""`predictions.npz`: every answer that was scored, so that any figure can be recomputed."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fbua_jax.core.files import npz
from fbua_jax.data import Chips
from fbua_jax.jobs.engine import Engine
from fbua_jax.jobs.trials import Trial

FILE = "predictions.npz"


def describe(trial: Trial, **more: Any) -> str:
    """A trial's entry in `trials`: its columns in `results.csv`, but for the victim's."""
    columns = {k: v for k, v in trial.columns().items() if k not in ("victim", "defence")}
    return json.dumps(columns | more)


def of_chips(
    victims: Sequence[str],
    test: Chips,
    clean: Any,
    scored: Chips | None = None,
    answers: Mapping[str, Any] | None = None,
    **more: Any,
) -> bytes:
    """`clean` is [victims, chips] on `test`, and each of `answers` the same on `scored`."""
    arrays = {
        "classes": test.classes,
        "victims": victims,
        "test_ids": test.ids,
        "test_labels": test.labels,
        "test_predictions": clean,
    }
    if scored and answers:
        arrays |= {"ids": scored.ids, "labels": scored.labels}
        arrays |= {"trials": list(answers), "predictions": list(answers.values())}
    return npz(**arrays, **more)


def of_scenes(engine: Engine) -> bytes:
    """Every detection of every trial that the engine has read."""
    splits = dict.fromkeys(trial.split for trial in engine.read)
    names = dict.fromkeys(name for split in splits for name in split.load().ids)
    ids = {name: row for row, name in enumerate(names)}
    described, places, detections = [], [], []
    for number, (trial, (arrays,)) in enumerate(engine.read.items()):
        rows = np.array([ids[name] for name in trial.split.load().ids])
        more = {"classes": trial.victim.classes, "scenes": rows.tolist()}
        described.append(json.dumps(trial.columns() | more))
        scene, rank = np.nonzero(arrays["detections"][..., 5])
        places.append(np.c_[np.full(len(scene), number), rows[scene]])
        detections.append(arrays["detections"][scene, rank])
    return npz(
        ids=list(ids),
        trials=described,
        places=np.concatenate(places).astype(np.int32),
        detections=np.concatenate(detections),
    )
