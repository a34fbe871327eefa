"""Time our steps on GPUs, beside PyTorch and on 1 to 8 devices: `python benchmarks/gpu.py`.

With `--compile` it needs no GPU, only the `cuda` extra. It then checks the paper presets' bounds
for eight H100s, and exits with 1 if one is missed.
"""

import os
import sys
from pathlib import Path

import sides
import speed
import tyro

from fbua_jax.presets import EIGHT

_SIZE, _BATCH = 224, 32


def main(
    compile: bool = False,
    models: tuple[str, ...] = (*EIGHT, "yolov3"),
    mstar: Path | None = None,
    ssdd: Path | None = None,
) -> None:
    """Print Markdown tables.

    Args:
        compile: Compile and count, and time nothing.
        models: The architectures to time, or whose steps to compile.
        mstar: With --compile, plan for these chips in place of simulated ones.
        ssdd: The same, for scenes.
    """
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU
    if compile:
        os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1"}
        import eight_gpus

        sys.exit(0 if eight_gpus.within_bounds(models, mstar, ssdd) else 1)
    with sides.process() as run:
        gpus = run(_count_gpus)
        if not gpus:
            sys.exit("JAX finds no GPU. Install the cuda extra, or pass --compile.")
        counts = [n for n in (1, 2, 4, 8) if n <= gpus]
        print(f"| Milliseconds an image | Model | {' | '.join(f'{n} GPUs' for n in counts)} |")
        print("|---|---|" + "--:|" * len(counts))
        for work in "df_uap", "training":
            for task in filter(None, (_task(work, name) for name in models)):
                times = " | ".join(f"{run(_time_on, n, task):.3f}" for n in counts)
                print(f"| {work} | {task.model} | {times} |", flush=True)
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    print("\nOn one GPU, beside PyTorch.\n")
    speed.main(("df_uap", "training"), models, (_SIZE,), _BATCH, precision=("bfloat16",))


def _task(work: speed.Work, name: str) -> sides.Task | None:
    task = speed.task_of(work, name, 88 if name == "aconvnet" else _SIZE, _BATCH)
    return task and task._replace(precision="bfloat16")


def _count_gpus() -> int:
    import jax

    return sum(device.platform == "gpu" for device in jax.devices())


def _time_on(count: int, task: sides.Task) -> float:
    import jax
    import jax_side

    from fbua_jax.core.devices import using

    with using(jax.devices()[:count]):
        run = jax_side.prepare(task)
        run()
        return sides.best_time(run)


if __name__ == "__main__":
    tyro.cli(main)
