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
from fbua_jax.jobs.store import Arrays, Job
from fbua_jax.report.blocks import Cell, Finding, Table, beside
from fbua_jax.studies.transfer.outcomes import Outcomes
from fbua_jax.studies.transfer.plan import Plan
from fbua_jax.studies.transfer.sections.classes import studied
from fbua_jax.studies.transfer.trials import Trial

_CHIPS = 20


def probe(model: Model, images: Images, delta: Delta) -> dict[str, Array]:
    """What the model makes of δ alone, unclipped, compared with its effect on chips."""
    n = len(images)
    output = model(jnp.concatenate([images, perturb(images, delta), jnp.stack([delta, 0 * delta])]))
    # The last layer's mean over positions is what the classifier reads.
    last = output.features[-1] if output.features else output.logits
    pooled = last.reshape(len(last), -1, last.shape[-1]).mean(1)
    clean, perturbed, (alone, blank) = pooled[:n], pooled[n:-2], pooled[-2:]
    own, shift = alone - blank, (perturbed - clean).mean(0)
    length = partial(jnp.linalg.norm, axis=-1)
    return {
        "answer": output.logits[-2].argmax(),
        "blank_answer": output.logits[-1].argmax(),
        "strength": length(own) / (length(clean - blank[None]).mean() + 1e-12),
        "alignment": own @ shift / (length(own) * length(shift) + 1e-12),
    }


def _trials(plan: Plan) -> list[Trial]:
    noise = plan.control_trials("sign", plan.setup.eps[0])
    return [series[0] for series in [*studied(plan), noise]]


def _probe_job(plan: Plan, trial: Trial) -> Job:
    def compute(progress: Progress) -> Arrays:
        chips, found = plan.subset(), []
        images = chips.images[np.linspace(0, len(chips) - 1, _CHIPS).astype(int)]
        for victim in plan.victims:
            side = plan.setup.side_of(victim)
            own = _compiled_probe()(victim.model, resize(images, side), plan.delta(trial, side))
            places = victim.labels_in(chips.classes)
            found.append(own | {key: places[int(own[key])] for key in ("answer", "blank_answer")})
        return jax.tree.map(lambda *values: np.array(values), *found)

    return plan.trial_job("probe", trial, compute, 2 * _CHIPS)


@cache
def _compiled_probe() -> Callable[..., dict[str, Array]]:
    return tuned_jit(probe)


def jobs(plan: Plan) -> list[Job]:
    return [
        job for trial in _trials(plan) for job in (_probe_job(plan, trial), plan.score_job(trial))
    ]


def present(outcomes: Outcomes) -> Finding:
    names, rows = [*outcomes.classes, "other"], []
    details: list[list[Cell | str]] = []
    summary: list[list[Cell | str]] = []
    for trial in _trials(outcomes.plan):
        found = outcomes.setup.store.arrays(_probe_job(outcomes.plan, trial))
        matches = []
        for place, counts in enumerate(outcomes.transfers([trial])):
            victim, answer = outcomes.names[place], found["answer"][place]
            blank = found["blank_answer"][place]
            top = metrics.dominant_labels(counts)[:1]
            matches.append([answer in top, blank in top])
            answers, labels = outcomes.predictions(trial)[place], outcomes.chips.labels
            fooled = (answers != labels) & (outcomes.clean[place] == labels)
            if landed := metrics.rate(answers[fooled] == answer):
                rows.append(outcomes.row("features", trial, victim, landed, "lands_on_own_label"))
            labelled = [names[top[0]] if top else "–", names[answer], names[blank]]
            measures = [f"{found[key][place]:.2f}" for key in ("strength", "alignment")]
            details.append([trial.title, victim, *labelled, beside(landed), *measures])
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
