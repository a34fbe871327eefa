"""`fbua audit`."""

from fbua_jax.auditing.calls import run_audit
from fbua_jax.cli.options import Audit
from fbua_jax.cli.running import save_and_show, start_jax


def run(options: Audit) -> int:
    start_jax()
    result = run_audit(options.model, options.data, options, options.out)
    save_and_show(result.results, options.out)
    return result.status
