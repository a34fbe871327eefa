"""The time and peak memory of an audit of a million chips: `python benchmarks/million_chips.py`."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tyro

_STEP = 10  # grey levels between the two classes


def by_brightness(images: np.ndarray) -> np.ndarray:
    """A model so cheap that reading and changing the chips is all the work."""
    return (255 * images.mean((1, 2, 3)) - 99.5 - _STEP / 2)[:, None] * [-1, 1]


def main(count: int = 10**6, side: int = 48) -> None:
    """Run the controls on so many random 8-bit chips, from an .npz file. It needs GNU time."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "chips.npz")
        _write(file, count, side)
        audit = f"audit --model million_chips:by_brightness --crop {side} --only controls"
        command = [sys.executable, "-m", "fbua_jax", *audit.split(), "--effort", "quick"]
        measured = ["/usr/bin/time", "--format", "%e s, %M kB at most"]
        paths = ["--data", file, "--out", Path(folder, "out")]
        subprocess.run([*measured, *command, *paths], cwd=Path(__file__).parent, check=True)


def _write(file: Path, count: int, side: int) -> None:
    labels = np.arange(count) % 2
    images = np.random.default_rng(0).integers(50, 150, (count, side, side), np.uint8)
    images[1::2] += _STEP
    np.savez(file, x_test=images, y_test=labels)


if __name__ == "__main__":
    tyro.cli(main)
