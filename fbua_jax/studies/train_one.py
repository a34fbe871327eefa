"""`fbua train`: one model, in a folder of its own."""

from dataclasses import replace

from fbua_jax.devices import is_leader
from fbua_jax.files import files_under, npz
from fbua_jax.models import read_card
from fbua_jax.models.saved import CARD
from fbua_jax.options import TrainOptions
from fbua_jax.presets import PRESETS
from fbua_jax.report.results import Row, to_csv
from fbua_jax.settings import check_seed
from fbua_jax.store import Store
from fbua_jax.studies import outputs, subjects
from fbua_jax.studies.runner import run_jobs
from fbua_jax.studies.sources import open_source


def run(options: TrainOptions, side_by_side: bool = False) -> None:
    outputs.check_free(options.out, (CARD, "results.csv", "predictions.npz"))
    store, preset = Store(options.out / ".store"), PRESETS[options.preset]
    preprocessing, seed = options.preprocessing, check_seed(options.seed)
    source = open_source(options.data, preprocessing, store, options.classes, options.validation)
    recipe = preset.recipe_of(options.model, source.simulated, options.epochs, options.brightness)
    given: dict = {"batch": options.batch, "rate": options.rate}
    recipe = replace(recipe, **{name: value for name, value in given.items() if value is not None})
    size = preset.size_of(options.model, preprocessing.crop)
    subject = subjects.trained(options.model, source, recipe, size, seed, store)
    test = subjects.clean_job(subject, source)
    run_jobs([test], store, side_by_side)
    if not is_leader():
        return
    chips, predictions = source.test.load(), store.arrays(test)["predictions"]
    accuracy = subjects.accuracy(predictions, source)
    row = Row(
        study="train",
        dataset=source.name,
        victim=subject.name,
        defence=subject.defence,
        seed=seed,
        metric="accuracy",
        rate=accuracy,
    )
    folder = store.run(subject.job)
    # The card comes after its weights, so the folder is a whole model at every moment.
    model = [*files_under(folder / read_card(folder).weights), folder / CARD]
    files: dict[str, bytes | str] = {
        f.relative_to(folder).as_posix(): f.read_bytes() for f in model
    }
    files["results.csv"] = to_csv([row])
    files["predictions.npz"] = npz(
        classes=chips.classes,
        test_ids=chips.ids,
        test_labels=chips.labels,
        test_predictions=[predictions],
    )
    outputs.publish(options.out, files, sweep=("weights-",))
    lines = [
        *source.notes,
        f"{subject.name}: {accuracy.value:.1%} of {accuracy.n:,} held-out chips of {source.name} "
        f"right (95% interval {accuracy.low:.1%} to {accuracy.high:.1%}).",
        subjects.accuracy_warning(subject.name, accuracy.value, len(source.classes)),
        f"Model: {options.out}",
    ]
    print(*filter(None, lines), sep="\n")
