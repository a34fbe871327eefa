"""`fbua prepare`: one TFDS data set."""

from fbua_jax.cli.options import Prepare
from fbua_jax.tfds import prepare


def run(options: Prepare) -> None:
    print(f"Prepared tfds:{options.name} in {prepare(options.name, options.data).data_dir}.")
