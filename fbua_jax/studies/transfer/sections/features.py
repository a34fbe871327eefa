"""A test of the paper's hypothesis that a perturbation works by exciting spurious features."""

from collections.abc import Callable
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from fbua_jax.core.devices import tuned_jit
from fbua_jax.core.resizing import resize
from fbua_jax.core.threat import perturb
from fbua_jax.core.types import Delta, Images, Model, Progress
from fbua_jax.evaluate import metrics
from fbua_jax.jobs.engine import Engine
from fbua_jax.jobs.models import OpenModel
from fbua_jax.jobs.store import Arrays, Job
from fbua_jax.jobs.trials import Trial
from fbua_jax.report.blocks import Cell, Finding, Table, percent
from fbua_jax.studies.transfer.outcomes import Outcomes
from fbua_jax.studies.transfer.plan import Plan
from fbua_jax.studies.transfer.sections.classes import studied

_CHIPS = 20


def response(model: Model, images: Images, delta: Delta) -> dict[str, Array]:
    """What the model makes of δ alone, unclipped, compared with its effect on chips."""
    n = len(images)
    output = model(jnp.concatenate([images, perturb(images, delta), jnp.stack([delta, 0 * delta])]))
    # The last layer's mean over positions is what the classifier reads.
    last = output.features[-1] if output.features else output.logits
    pooled = last.reshape(len(last), -1, last.shape[-1]).mean(1)
    clean, perturbed, (alone, blank) = pooled[:n], pooled[n:-2], pooled[-2:]
    move, shift = alone - blank, (perturbed - clean).mean(0)
    length = partial(jnp.linalg.norm, axis=-1)
    return {
        "answer": output.logits[-2].argmax(),
        "blank_answer": output.logits[-1].argmax(),
        "strength": length(move) / (length(clean - blank[None]).mean() + 1e-12),
        "alignment": move @ shift / (length(move) * length(shift) + 1e-12),
    }


def _trials(plan: Plan) -> list[Trial]:
    noise = plan.control_trials("sign", plan.eps[0])
    return [series[0] for series in [*studied(plan), noise] if _open_victims(series[0])]


def _responses(engine: Engine, trial: Trial, progress: Progress) -> Arrays:
    chips, found = trial.split.load(), []
    images = chips.images[np.linspace(0, len(chips) - 1, _CHIPS).astype(int)]
    for victim in _open_victims(trial).values():
        enlarged, delta = resize(images, victim.shape[:2]), engine.delta(trial, victim.shape)
        seen = _compiled()(victim.model, enlarged, delta)
        labels = victim.labels_in(chips.classes)
        found.append(seen | {key: labels[int(seen[key])] for key in ("answer", "blank_answer")})
    return jax.tree.map(lambda *values: np.array(values), *found)


def _open_victims(trial: Trial) -> dict[int, OpenModel]:
    """The victims that run in JAX, by their number. Others show nothing of their inside."""
    return {n: victim for n, victim in enumerate(trial.victims) if not victim.no_gradient}


@cache
def _compiled() -> Callable[..., dict[str, Array]]:
    return tuned_jit(response)


def jobs(plan: Plan) -> list[Job]:
    trials = _trials(plan)
    return plan.engine.jobs(trials) + [plan.engine.job(trial, _responses) for trial in trials]


def present(outcomes: Outcomes) -> Finding:
    names, rows = [*outcomes.classes, "other"], []
    details: list[list[Cell | str]] = []
    summary: list[list[Cell | str]] = []
    for trial in _trials(outcomes.plan):
        found = outcomes.engine.store.arrays(outcomes.engine.job(trial, _responses))
        matches, transfers = [], outcomes.transfers([trial])
        for row, (number, victim) in enumerate(_open_victims(trial).items()):
            answer, blank = found["answer"][row], found["blank_answer"][row]
            top = metrics.dominant_labels(transfers[number])[:1]
            matches.append([answer in top, blank in top])
            answers, labels = outcomes.predictions(trial)[number], outcomes.labels
            fooled = (answers != labels) & (outcomes.clean[number] == labels)
            if landed := metrics.rate(answers[fooled] == answer):
                rates = {("lands_on_own_label", ""): landed}
                rows += outcomes.engine.rows("features", trial, number, rates)
            labelled = [names[top[0]] if top else "–", names[answer], names[blank]]
            measures = [f"{found[key][row]:.2f}" for key in ("strength", "alignment")]
            details.append([trial.title, victim.name, *labelled, percent(landed), *measures])
        agreeing = [f"{count} of {len(matches)}" for count in np.sum(matches, 0)]
        means = [f"{found[key].mean():.2f}" for key in ("strength", "alignment")]
        summary.append([trial.title, *agreeing, *means])
    text = (
        "If δ carried a class of its own, a victim shown δ alone would answer with its top "
        "dominant label, and do so more often than when shown a black image. Strength is how far "
        "δ alone moves the last layer's features from those of a black image, where a chip moves "
        "them by 1. Alignment is the cosine between that move and the mean move that δ causes on "
        "chips. Figures are for the first seed."
    )
    overview = Table(
        "spurious_features",
        "Victims whose answer is their top dominant label, and means over victims.",
        ("perturbation", "on δ alone", "on a black image", "strength", "alignment"),
        summary,
    )
    header = "perturbation", "victim", "top dominant label", "answer on δ", "on a black image"
    by_victim = Table(
        "spurious_features_by_victim",
        "The same by victim, with the share of fooled chips that get the same answer as δ alone.",
        (*header, "same answer, %", "strength", "alignment"),
        details,
        labels=5,
    )
    return Finding(rows, [text, overview, by_victim])
