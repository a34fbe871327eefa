"""`fbua train`: one model, in a folder of its own."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeVar

from fbua_jax.core.devices import is_leader
from fbua_jax.core.files import npz
from fbua_jax.errors import require
from fbua_jax.evaluate import detect
from fbua_jax.jobs import outputs
from fbua_jax.jobs.runner import run_jobs
from fbua_jax.jobs.store import Arrays, Job, Store, saving
from fbua_jax.models.network import bare_module
from fbua_jax.models.saved import CARD
from fbua_jax.options import TrainOptions
from fbua_jax.presets import PRESETS
from fbua_jax.report.results import Row, to_csv
from fbua_jax.settings import Recipe, check_seed, given
from fbua_jax.studies import subjects
from fbua_jax.studies.ships import setup, trials
from fbua_jax.studies.sources import open_source
from fbua_jax.studies.subjects import Subject

R = TypeVar("R", bound=Recipe)


class Scored(NamedTuple):
    rows: list[Row]
    predictions: Arrays
    lines: list[str | None]


Training = tuple[Subject, Job, Callable[[Arrays], Scored]]  # with its test, and how to read that


def run(options: TrainOptions, side_by_side: bool = False) -> None:
    outputs.check_free(options.out, (CARD, "results.csv", "predictions.npz"))
    store = Store(options.out / ".store")
    check_seed(options.seed)
    detects = getattr(bare_module(options.model, 2), "detects", False)
    subject, test, read = (_detector if detects else _classifier)(options, store)
    run_jobs([test], store, side_by_side)
    if not is_leader():
        return
    scored, files = read(store.arrays(test)), outputs.model_files(store.run(subject.job))
    files |= {"results.csv": to_csv(scored.rows), "predictions.npz": npz(**scored.predictions)}
    outputs.publish(options.out, files, sweep=("weights-", *outputs.OF_A_HARDENING))
    print(*filter(None, scored.lines), f"Model: {options.out}", sep="\n")


def _with_choices[R: Recipe](recipe: R, options: TrainOptions) -> R:
    return replace(recipe, **given(batch=options.batch, rate=options.rate))


def _classifier(options: TrainOptions, store: Store) -> Training:
    require(options.size is options.width is None, "--size and --width apply to detectors.")
    preset, preprocessing = PRESETS[options.preset], options.preprocessing
    source = open_source(
        options.data, preprocessing, store, options.classes, options.validation, options.condition
    )
    recipe = preset.recipe_of(options.model, source.simulated, options.epochs, options.brightness)
    how = _with_choices(recipe, options), preset.size_of(options.model, preprocessing.crop)
    subject = subjects.trained(options.model, source, *how, options.seed, store)

    def read(arrays: Arrays) -> Scored:
        chips, accuracy = source.test.load(), subjects.accuracy(arrays["predictions"], source)
        row = Row(
            study="train",
            dataset=source.name,
            victim=subject.name,
            defence=subject.defence,
            seed=options.seed,
            metric="accuracy",
            rate=accuracy,
        )
        predictions = {
            "classes": chips.classes,
            "test_ids": chips.ids,
            "test_labels": chips.labels,
            "test_predictions": [arrays["predictions"]],
        }
        lines = [
            *source.notes,
            f"{subject.name}: {accuracy.value:.1%} of {accuracy.n:,} held-out chips of "
            f"{source.name} right (95% interval {accuracy.low:.1%} to {accuracy.high:.1%}).",
            subjects.accuracy_warning(subject.name, accuracy.value, len(source.classes)),
        ]
        return Scored([row], predictions, lines)

    return subject, subjects.clean_job(subject, source), read


def _detector(options: TrainOptions, store: Store) -> Training:
    require(
        options.condition == "standard" and not options.brightness,
        "--condition and --brightness apply to classifiers.",
    )
    preset = setup.chosen_preset(options.preset, options.data, options)
    source, name = setup.open_scenes(options.data, preset, options), options.model
    how = _with_choices(preset.recipe, options), preset.size, options.seed, store
    subject = subjects.trained(name, source, *how, **setup.module_options(name, preset))
    trial = trials.Trial(subject, trials.whole_test_split(source), seed=options.seed)

    def read(arrays: Arrays) -> Scored:
        rates = trials.figures(trial, arrays, arrays)
        predictions = {
            "classes": source.classes,
            "test_ids": trial.ground.scenes.ids,
            "test_detections": arrays["detections"],
        }
        lines = [*source.notes, trials.sentence(trial, rates), trials.warning(trial, rates)]
        return Scored(trials.rows("train", trial, rates), predictions, lines)

    make = saving(lambda progress: trials.score(trial, trial.ground.scenes, progress))
    settings = {"data": source.test.digest, "version": detect.VERSION}
    return subject, Job("test", f"{name} on {source.name}", settings, make, (subject.job,)), read
