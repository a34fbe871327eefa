"""`fbua ships`: the NOE paper's studies."""

from fbua_jax.cli.options import Ships
from fbua_jax.cli.running import run_study, start_jax
from fbua_jax.studies.ships import run as study
from fbua_jax.studies.ships.setup import prepare


def run(options: Ships) -> None:
    start_jax(options.hosts)
    run_study(study, prepare(options), options)
