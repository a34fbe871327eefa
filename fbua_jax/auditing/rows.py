"""One model's rows in `results.csv`."""

from dataclasses import replace

from fbua_jax.auditing.certified import certified_rates
from fbua_jax.auditing.verdict import ACCURACY, FOOLING, Verdict, WorstCase
from fbua_jax.report.results import FAILED, MEAN, WORST_CASE, Row


def verdict_rows(verdict: Verdict, study: str) -> list[Row]:
    engine = verdict.engine
    rows = engine.rows(study, verdict.clean, rates=verdict.rates(verdict.clean))
    for trial in verdict.probes.values():
        rows += engine.rows(study, trial, rates={ACCURACY: verdict.accuracy(trial)})

    def headline(case: WorstCase, attack: str) -> list[Row]:
        rates = {key: case.rates[key] for key in (FOOLING, ACCURACY)}
        rates |= case.rates if verdict.model.detects else {}
        named = engine.rows(study, case.used[0], 0, rates, attack=attack, seed=None, substitute="")
        conditions = (filter(None, [view, FAILED * bool(case.failed)]) for _, view in rates)
        return [
            replace(row, rung=case.rung, condition=", ".join(parts))
            for row, parts in zip(named, conditions, strict=True)
        ]

    if (mean := verdict.natural) and (worst := verdict.worst_corruption):
        for trial in mean.trials:
            overall = {key: rate for key, rate in verdict.rates(trial).items() if not key[1]}
            rows += engine.rows(study, trial, rates=overall, rung=mean.rung)
        rows += [*headline(mean, MEAN), *headline(worst, WORST_CASE)]
    for case in verdict.worst:
        for trial in case.trials:
            rows += engine.rows(study, trial, rates=verdict.rates(trial), rung=case.rung)
        rows += headline(case, WORST_CASE)
    for case in verdict.certified:
        rates = {(name, ""): rate for name, rate in certified_rates(verdict, case).items()}
        budget = {"eps": case.threat.eps, "norm": case.threat.norm}
        rows += engine.rows(study, case.trials[0], 0, rates, rung=case.rung, **budget)
    return rows
