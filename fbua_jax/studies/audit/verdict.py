"""What an audit found, in plain words, tables and rows."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from fbua_jax import attacks
from fbua_jax.evaluate import metrics
from fbua_jax.evaluate.metrics import Rate
from fbua_jax.options import Rung
from fbua_jax.report import figures
from fbua_jax.report.blocks import Block, Cell, Figure, Table, beside, interval
from fbua_jax.report.results import FAILED, Row
from fbua_jax.settings import show_eps
from fbua_jax.studies import crafting, subjects
from fbua_jax.studies.audit.ladder import ACCESS, Ladder, Probe

_CLEAR_GAP = 0.03  # on top of the intervals, before two rates count as contradicting


class Verdict:
    def __init__(self, ladder: Ladder, rungs: Mapping[Rung, Sequence[Probe]]) -> None:
        self.ladder, self.target, self.rungs = ladder, ladder.target, rungs
        self.chips = ladder.target.test
        self.probes = [probe for probes in rungs.values() for probe in probes]
        self.answers = {
            probe: ladder.store.arrays(probe.job)["predictions"]
            for probe in (ladder.clean, ladder.masked, *self.probes)
        }
        self.right = self.answers[ladder.clean] == self.chips.labels
        self.worst = self.strongest([probe for probe in self.probes if probe.delta])

    def accuracy(self, probe: Probe) -> Rate:
        right = self.answers[probe] == self.chips.labels
        return metrics.wilson(float(right.mean()), len(right))

    def fooling(self, probe: Probe) -> Rate:
        fooled = (self.answers[probe] != self.chips.labels)[self.right]
        return metrics.wilson(float(fooled.mean()), len(fooled))

    def by_class(self, probe: Probe) -> dict[str, Rate]:
        fooled, labels = self.answers[probe] != self.chips.labels, self.chips.labels
        named = enumerate(self.chips.classes)
        rates = {name: metrics.rate(fooled[self.right & (labels == i)]) for i, name in named}
        return {name: rate for name, rate in rates.items() if rate}

    def strongest(self, probes: Sequence[Probe]) -> Probe | None:
        """Of equals, the one that needs least access."""
        return max(probes, key=lambda probe: self.fooling(probe).value, default=None)

    def failed(self, probe: Probe) -> bool:
        origin, store = probe.origin, self.ladder.store
        if probe.rung == "per_image":  # all follow the gradient, and FGSM does nothing else
            return not store.arrays(self.rungs["per_image"][0].job)["changed"]
        return origin is not None and not crafting.crafted(origin, store).meta["moved"]

    def rows(self, study: str) -> list[Row]:
        def row(probe: Probe, metric: str, rate: Rate, condition: str = "") -> Row:
            return Row(
                study=study,
                dataset=self.target.source.name,
                attack=probe.attack,
                substitute=probe.substitute,
                victim=self.target.name,
                defence=self.target.defence,
                norm=self.ladder.threat.norm if probe.rung else "",
                eps=self.ladder.threat.eps if probe.rung else None,
                seed=probe.seed,
                condition=", ".join(filter(None, [condition, FAILED * self.failed(probe)])),
                metric=metric,
                rate=rate,
            )

        clean, masked = self.ladder.clean, self.ladder.masked
        rows = [row(clean, "accuracy", self.accuracy(clean))]
        rows.append(row(masked, "accuracy", self.accuracy(masked), "target masked"))
        for probe in self.probes:
            rows.append(row(probe, "fooling", self.fooling(probe)))
            rows.append(row(probe, "accuracy", self.accuracy(probe)))
            rows += [row(probe, "fooling", r, name) for name, r in self.by_class(probe).items()]
        return rows

    def summary(self) -> list[str]:
        return [self._accuracy(), *self._worst_case(), self._leaning()]

    def _accuracy(self) -> str:
        clean = self.accuracy(self.ladder.clean)
        return (
            f"{self.target.name} gets {clean.value:.1%} of {clean.n:,} held-out chips of "
            f"{self.target.source.name} right. Fooling is counted on those {self.right.sum():,}."
        )

    def _worst_case(self) -> list[str]:
        if self.worst is None or self.worst.rung is None:
            return ["No universal perturbation was tested."]
        rate, threat = self.fooling(self.worst), self.ladder.threat
        weakest = sorted(self.by_class(self.worst).items(), key=lambda pair: -pair[1].value)
        is_file = self.worst.rung == "transfer" and not self.worst.substitute
        access = "whatever its file was made with" if is_file else ACCESS[self.worst.rung]
        return [
            f"Worst case found: one perturbation within {show_eps(threat.eps)} ({threat.norm}), "
            f"{self.worst.attack}, fools {rate.value:.1%} of them. It needs "
            f"{access}. A stronger one may exist.",
            f"Weakest classes under it: {', '.join(f'{n} {r.value:.0%}' for n, r in weakest[:3])}.",
        ]

    def _leaning(self) -> str:
        masked = self.accuracy(self.ladder.masked)
        chance = np.bincount(self.chips.labels).max() / len(self.chips)
        leans = "leans" if masked.low > chance + 0.1 * (1 - chance) else "hardly leans"
        text = (
            f"It {leans} on the clutter: with the target masked out it gets {masked.value:.1%} "
            f"right, where naming the largest class gets {chance:.1%}."
        )
        if offset := self.strongest([p for p in self.probes if p.attack in attacks.OFFSETS]):
            fooled = self.fooling(offset).value
            leans = "leans" if fooled > 0.1 else "hardly leans"
            text += f" It {leans} on brightness: a flat offset fools {fooled:.1%}."
        return text

    def warnings(self) -> list[str]:
        accuracy = self.accuracy(self.ladder.clean).value
        lines = [subjects.accuracy_warning(self.target.name, accuracy, len(self.chips.classes))]
        lines += [
            f"{p.attack} failed: it found no slope to follow."
            for p in self.probes
            if self.failed(p)
        ]
        best = {rung: self.strongest(probes) for rung, probes in self.rungs.items()}
        ranked = [(rung, self.fooling(probe)) for rung, probe in best.items() if probe]
        for place, (rung, rate) in enumerate(ranked):
            beaten_by = [own for own, r in ranked[:place] if r.low > rate.high + _CLEAR_GAP]
            if beaten_by and rung != "transfer":
                lines.append(
                    f"The {rung} rung has more access than {' and '.join(beaten_by)}, yet fools "
                    "less. Its search fell short, or the model masks its gradients or scores: do "
                    "not read that figure as robustness."
                )
        return [line for line in lines if line]

    def _figures(self, probe: Probe) -> list[Cell | str]:
        rate = self.fooling(probe)
        return [beside(rate), interval(rate), Cell(beside(self.accuracy(probe)).text)]

    def ladder_table(self) -> Table:
        rows: list[list[Cell | str]] = []
        for rung, access in ACCESS.items():
            if probe := self.strongest(self.rungs.get(rung, [])):
                rows.append([rung, access, probe.attack, *self._figures(probe)])
            else:
                reason = " (no gradients)" if rung in self.rungs else ""
                rows.append([rung, access, f"not tested{reason}", "", "", ""])
        header = "rung", "the attacker has", "strongest", "fooled", "95% interval", "accuracy"
        return Table("ladder", "The strongest attack on each rung, in %.", header, rows, labels=3)

    def details(self) -> list[Block]:
        best = [probe for own in self.rungs.values() if (probe := self.strongest(own))]
        if not best:
            return []
        by_class = list(map(self.by_class, best))
        blocks: list[Block] = [
            Table(
                "attacks",
                "Every attack, in %.",
                ("attack", "seed", "fooled", "95% interval", "accuracy"),
                [
                    [p.attack, str("" if p.seed is None else p.seed), *self._figures(p)]
                    for p in self.probes
                ],
            ),
            Table(
                "classes",
                "Fooled in %, by class, under each rung's strongest attack.",
                ["class", *[probe.attack for probe in best]],
                [[Cell(name), *[beside(own[name]) for own in by_class]] for name in by_class[0]],
            ),
        ]
        if shown := [probe for probe in best if probe.delta]:
            caption = "Each rung's strongest perturbation, and chips with the model's answers."
            blocks.insert(0, Figure("perturbations", caption, partial(self._draw, shown)))
        return blocks

    def _draw(self, probes: Sequence[Probe]) -> figures.Figure:
        rows = metrics.balanced_subset(self.chips.labels, self.right, 1)[:7]
        eps, grid = self.ladder.threat.eps, {}
        for probe in self.ladder.clean, *probes:
            delta = probe.delta() if probe.delta else np.zeros_like(self.chips.images[0])
            answers = [self.chips.classes[self.answers[probe][row]] for row in rows]
            pairs = zip(self.chips.images[rows] + delta, answers, strict=True)
            chips = [figures.Picture(image, 0, 1, answer) for image, answer in pairs]
            grid[probe.attack] = [figures.Picture(delta, -eps, eps, "δ", "RdBu_r"), *chips]
        return figures.pictures(grid)
