"""What several commands do: start JAX, run a study, and show a result."""

import os
from pathlib import Path
from types import ModuleType
from typing import Any

from fbua_jax.cli.options import Hosts, Ships, Transfer
from fbua_jax.core import devices
from fbua_jax.core.cache import cache_folder
from fbua_jax.core.compile_cache import keep_compiled_programs
from fbua_jax.jobs import dry_run
from fbua_jax.jobs.outputs import STUDY_FILES, Results, check_free
from fbua_jax.jobs.runner import run_jobs
from fbua_jax.report import terminal


def start_jax(hosts: Hosts | None = None) -> None:
    """Make the settings that a program may choose but a library may not."""
    # By default JAX takes three quarters of a GPU's memory, which a PyTorch model may need.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if folder := cache_folder("compiled"):
        keep_compiled_programs(folder)
    if hosts and hosts.coordinator:
        devices.join_hosts(hosts.coordinator, hosts.processes, hosts.process)
    else:
        devices.split_cores()


def run_study(study: ModuleType, plan: Any, options: Transfer | Ships) -> None:
    """Do the jobs of a plan, or with `--dry-run` list them."""
    check_free(options.out, STUDY_FILES)
    jobs, store = study.jobs(plan, options), plan.engine.store
    if options.dry_run:
        print(dry_run.describe(jobs, store))
        return
    run_jobs(jobs, store)
    if devices.is_leader():
        save_and_show(study.results(plan, options), options.out)


def save_and_show(results: Results, out: Path) -> None:
    results.save(out)
    terminal.show(results.report)
    print(f"Report: {out / 'report.html'}")
