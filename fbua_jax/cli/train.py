"""`fbua train`: one model, in a folder of its own."""

from dataclasses import replace

from fbua_jax import models
from fbua_jax.cli.options import Train
from fbua_jax.cli.running import start_jax
from fbua_jax.core.devices import is_leader
from fbua_jax.core.files import npz
from fbua_jax.core.plugins import is_plugin
from fbua_jax.data.detection import holds_scenes
from fbua_jax.errors import require
from fbua_jax.jobs import detection, outputs, predictions
from fbua_jax.jobs.datasets import open_chips, open_scenes, simulated_world
from fbua_jax.jobs.detectors import detector_preset, trained_detector
from fbua_jax.jobs.engine import Engine
from fbua_jax.jobs.models import OpenModel, accuracy_warning
from fbua_jax.jobs.store import Store
from fbua_jax.jobs.training import trained_classifier
from fbua_jax.jobs.trials import on_test_split
from fbua_jax.models.external.plugin import make_plugin
from fbua_jax.models.saved import CARD
from fbua_jax.presets import DETECTOR, PRESETS
from fbua_jax.report.results import to_csv
from fbua_jax.settings import Recipe, check_seed, given


def run(options: Train) -> None:
    start_jax(options.hosts)
    outputs.check_free(options.out, (CARD, "results.csv", predictions.FILE))
    check_seed(options.seed)
    engine = Engine(Store(options.out / ".store"))
    name = _default_model(options.data) if options.model is None else options.model
    require(options.backbone is None or name == DETECTOR, f"--backbone applies to {DETECTOR}.")
    detects = getattr(make_plugin(name, 2, models.BUILT_IN).value, "detects", False)
    model = (_detector if detects else _classifier)(name, options, engine.store)
    trial = on_test_split(model)
    engine.run([trial])
    if not is_leader():
        return
    rates, arrays, test = engine.rates(trial), engine.arrays(trial), model.data.test.load()
    if detects:
        saved = npz(classes=model.classes, test_ids=test.ids, test_detections=arrays["detections"])
        lines = [detection.sentence(trial, rates), detection.warning(trial, rates)]
    else:
        accuracy = rates["accuracy", ""]
        rates = {("accuracy", ""): accuracy}
        saved = predictions.of_chips([model.title], test, [arrays["predictions"]])
        lines = [
            f"{model.name}: {accuracy.value:.1%} of {accuracy.n:,} held-out chips of "
            f"{model.data.name} right (95% interval {accuracy.low:.1%} to {accuracy.high:.1%}).",
            model.feeding,
            accuracy_warning(model.name, accuracy.value, len(model.classes)),
        ]
    rows = engine.rows("train", trial, rates=rates, seed=options.seed)
    files = outputs.model_files(engine.store.run(model.job))
    files |= {"results.csv": to_csv(rows), predictions.FILE: saved}
    outputs.publish(options.out, files, (*outputs.OF_A_MODEL, *outputs.OF_A_REPORT))
    print(*model.data.notes, *filter(None, lines), f"Model: {options.out}", sep="\n")


def _default_model(data: str) -> str:
    """Only scenes have one. A plug-in's data is checked when it is opened."""
    require(
        simulated_world(data) is None and (is_plugin(data) or holds_scenes(data)),
        f"--model is needed unless --data holds labelled scenes. Choose from: "
        f"{', '.join(models.BUILT_IN)}.",
    )
    return DETECTOR


def _with_choices[R: Recipe](recipe: R, options: Train) -> R:
    return replace(recipe, **given(batch=options.batch, rate=options.rate))


def _classifier(name: str, options: Train, store: Store) -> OpenModel:
    require(
        options.width is options.unlabelled is None, "--width and --unlabelled apply to detectors."
    )
    preset, data = PRESETS[options.preset], open_chips(options.data, options, store)
    recipe = preset.recipe_of(name, data.simulated, options.epochs)
    recipe = _with_choices(recipe, options)
    return trained_classifier(name, data, preset, recipe, options, options.seed, store, options)


def _detector(name: str, options: Train, store: Store) -> OpenModel:
    require(
        options.condition == "standard"
        and not (options.is_careful or options.resize or options.pad or options.channels),
        "--condition, --brightness, --noise, --standardise, --resize, --pad and --channels apply "
        "to classifiers.",
    )
    preset = detector_preset(options.preset, options.data, options, options.epochs, name)
    preset = replace(preset, recipe=_with_choices(preset.recipe, options))
    data = open_scenes(options.data, preset, options)
    return trained_detector(name, data, preset, options, options.seed, store)
