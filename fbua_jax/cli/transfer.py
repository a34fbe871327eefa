"""`fbua transfer`: the FBUA paper's studies."""

from fbua_jax.cli.options import Transfer
from fbua_jax.cli.running import run_study, start_jax
from fbua_jax.jobs.outputs import check_free
from fbua_jax.studies.transfer import run as study
from fbua_jax.studies.transfer.setup import prepare


def run(options: Transfer) -> None:
    start_jax(options.hosts)
    subset = options.out / study.SUBSET
    is_given = options.subset and options.subset.resolve() == subset.resolve()
    check_free(options.out, [] if is_given else [study.SUBSET])
    run_study(study, prepare(options), options)
