"""`fbua harden`."""

from fbua_jax.auditing.calls import run_hardening
from fbua_jax.auditing.training_set import FOLDER
from fbua_jax.cli.options import Harden
from fbua_jax.cli.running import save_and_show, start_jax
from fbua_jax.jobs.outputs import EXPORTS


def run(options: Harden) -> int:
    start_jax()
    result = run_hardening(options.model, options.data, options, options.out)
    save_and_show(result.results, options.out)
    if result.model is None:
        print(f"Training set: {options.out / FOLDER}")
        return result.status
    file = next((name for name in EXPORTS if name in result.results.files), "")
    print(f"Model: {options.out / file}")
    return result.status
