"""`fbua simulate`: one simulated world, as class folders."""

import io

from fbua_jax import data, simulate
from fbua_jax.cli.options import Simulate
from fbua_jax.cli.running import start_jax
from fbua_jax.jobs import outputs
from fbua_jax.jobs.datasets import simulated_chips
from fbua_jax.settings import check_seed

_SHEET = "contact_sheet.png"


def run(options: Simulate) -> None:
    start_jax()
    out, world = options.out, check_seed(options.seed)
    outputs.check_free(out, [_SHEET])
    splits = {name: simulated_chips(world, name) for name in ("train", "test")}
    data.write_folders(data.Dataset(out.name, simulate.CLASSES, splits), out)
    sheet = io.BytesIO()
    data.contact_sheet(splits["train"]).save(sheet, "png")
    outputs.publish(out, {_SHEET: sheet.getvalue()})
    counts = " and ".join(f"{len(chips):,} {name}" for name, chips in splits.items())
    print(f"Wrote {counts} chips to {out}. Look at {out / _SHEET}.")
