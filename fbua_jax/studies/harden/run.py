"""Audit a model, go on training it under a defence, and audit the result afresh."""

from dataclasses import asdict, replace
from pathlib import Path

from fbua_jax import models, train
from fbua_jax.core.threat import Threat
from fbua_jax.core.types import Progress
from fbua_jax.errors import import_extra, require
from fbua_jax.jobs import outputs
from fbua_jax.jobs.outputs import STATE_DICT
from fbua_jax.jobs.runner import run_jobs
from fbua_jax.jobs.store import SCRATCH, Job, Store
from fbua_jax.models.saved import CARD
from fbua_jax.options import HardenOptions
from fbua_jax.presets import HARDENING_TIME, PRESETS
from fbua_jax.settings import Hardening, Recipe, given, parse_eps
from fbua_jax.studies.audit import climb
from fbua_jax.studies.audit.target import open_subject, target_of
from fbua_jax.studies.harden.comparison import compare
from fbua_jax.studies.sources import Source
from fbua_jax.studies.subjects import Subject
from fbua_jax.train.defences import DEFENCES


def run(options: HardenOptions, side_by_side: bool = False) -> bool:
    """Whether the hardened model passes `--fail-above`."""
    hardening = Hardening(options.defence, parse_eps(options.eps))
    _check(options)
    store = Store(options.store or options.out / "store")
    plain, source = open_subject(options, store, may_train=True)
    if host := plain.network.torch:
        import_extra("safetensors", "torch")  # before the work, not after it
    recipe = _recipe(plain, source, options)
    hard = hardened(plain, source, recipe, hardening, options.seed)

    def audit(subject: Subject) -> climb.Verdict:
        run_jobs([subject.job], store, side_by_side)
        threat = Threat(hardening.eps)
        return climb.examine(target_of(subject, source), threat, options, store, side_by_side)

    before, after = audit(plain), audit(hard)
    files = climb.files([before, after]) | outputs.model_files(store.run(hard.job))
    if host:
        files[STATE_DICT] = host.safetensors(hard.unfrozen().variables)
    report = compare(before, after, hardening, recipe)
    rows = [*before.rows("harden"), *after.rows("harden")]
    outputs.publish_report(options.out, report, rows, files, ("weights-", STATE_DICT))
    print(f"Model: {options.out / STATE_DICT if host else options.out}")
    return climb.passes(after, options.fail_above)


def _check(options: HardenOptions) -> None:
    climb.check(options)
    require(
        not Path(options.model).is_file(),
        f"{options.model} is a file, and an ONNX file or bare weights cannot be trained. Name the "
        "PyTorch module as --model package.module:build, and its state dict as --weights.",
    )
    inputs = Path(options.model), options.weights or Path(options.model)
    require(
        not {options.out.resolve(), (options.out / STATE_DICT).resolve()}
        & {own.resolve() for own in inputs if own.exists()},
        f"--out {options.out} holds the model to go on from, which would be replaced. "
        "Choose another --out.",
    )
    outputs.check_free(options.out, (*outputs.STUDY_FILES, CARD, STATE_DICT))


def _recipe(subject: Subject, source: Source, options: HardenOptions) -> Recipe:
    """Every defence gets about the same time."""
    usual = PRESETS["cpu"].recipe_of(subject.network.architecture, source.simulated)
    epochs = round(usual.epochs * HARDENING_TIME / DEFENCES[options.defence].cost)
    chosen = given(epochs=options.epochs, batch=options.batch, rate=options.rate)
    return replace(usual, **{"epochs": epochs, **chosen})


def hardened(
    base: Subject, source: Source, recipe: Recipe, hardening: Hardening, seed: int
) -> Subject:
    defence = "+".join(filter(None, [base.defence, hardening.defence]))

    def make(folder: Path, progress: Progress) -> None:
        chips = source.train.load().relabelled(base.classes)
        how = recipe, seed, folder / SCRATCH, progress, hardening
        training = {"data": source.name, "seed": seed, **asdict(recipe)}
        training |= {"defence": defence, "eps": hardening.eps}
        models.save(train.train(base.unfrozen(), chips, *how), folder, training)

    settings = {
        "recipe": recipe,
        "hardening": hardening,
        "seed": seed,
        "data": [source.name, source.train.digest],
        "version": train.VERSION,
    }
    label, needs = f"{base.name}, {hardening.defence}", (base.job, *source.train.needs)
    job = Job("harden", label, settings, make, needs, solitary=True)
    return replace(base, job=job, defence=defence)
