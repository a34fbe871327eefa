"""Train, harden and audit each architecture, and print the table of docs/robustness.md:
`python benchmarks/robustness_table.py --data DIR --out DIR`. Run it again to resume it."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import tyro

DEFENCES = "none", "per_image", "corruptions", "smoothing"
EPS, RADIUS = "8/255", "1/255"


def main(
    data: Path,
    out: Path,
    models: tuple[str, ...] = ("aconvnet", "shufflenet_v2", "squeezenet"),
    defences: tuple[str, ...] = DEFENCES,
    chips: int = 100,
    epochs: int | None = None,
) -> None:
    """AutoAttack and the certificate get a sample of `chips`; the rest get every test chip.

    `epochs` is of each defence, in place of its own number.
    """

    def fbua(name: str, command: str, model: Any, options: str = "") -> Path:
        folder = out / name
        if not (folder / "results.csv").exists():
            given = ["--model", model, "--data", data, "--out", folder, *options.split()]
            subprocess.run(
                [sys.executable, "-m", "fbua_jax", command, *given], check=True, stdout=2
            )
        return folder

    def audit(model: Path, name: str, options: str) -> dict[str, Any]:
        folder = fbua(f"{model.name}-{name}", "audit", model, options)
        return json.loads((folder / "summary.json").read_text("utf-8"))["models"][0]

    print("| Model | Defence | Clean | Natural | Universal | AutoAttack | Smoothed | Certified |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for name in models:
        plain = fbua(name, "train", name)
        for defence in defences:
            model, brief = plain, f"--defence {defence} --eps {EPS} --only controls --limit 10"
            brief += f" --epochs {epochs}" if epochs else ""
            if defence != "none":
                model = fbua(f"{name}-{defence}", "harden", plain, brief)
            whole = audit(model, "whole", f"--eps {EPS} --only natural controls white_box")
            attacked = audit(model, f"aa{chips}", f"--eps {EPS} --only per_image --limit {chips}")
            smoothed = audit(
                model, f"cert{chips}", f"--eps {RADIUS} --only certified --limit {chips}"
            )
            universal = [
                whole["rungs"][rung][EPS]["accuracy"] for rung in ("controls", "white_box")
            ]
            certified = smoothed["rungs"]["certified"][RADIUS]
            rates = (
                whole["clean"],
                whole["rungs"]["natural"]["mean"]["accuracy"],
                min(universal, key=lambda rate: rate["value"]),
                attacked["rungs"]["per_image"][EPS]["accuracy"],
                certified["smoothed_accuracy"],
                certified["accuracy"],
            )
            cells = " | ".join(f"{100 * rate['value']:.1f}" for rate in rates)
            print(f"| {name} | {defence} | {cells} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
