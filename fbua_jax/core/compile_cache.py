"""JAX's cache of compiled programs, which a program may set up but a library may not."""

import warnings
from contextlib import suppress
from pathlib import Path

import jax

_MOST_BYTES = 2**30
_LEAST_SECONDS = 0.2  # of compilation, for a program to be worth keeping


def keep_compiled_programs(folder: Path) -> None:
    """Cache compiled programs in `folder`, unless JAX was already given one.

    The cache only saves time, so a full disk or a folder that cannot be written is no error.
    """
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    if jax.config.values["jax_compilation_cache_dir"]:
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_compilation_cache_max_size", _MOST_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", _LEAST_SECONDS)
    with suppress(OSError):
        # JAX writes an entry's time last. One without it was cut short, and is never replaced.
        for entry in folder.glob("*-cache"):
            if not entry.with_name(f"{entry.name.removesuffix('cache')}atime").exists():
                entry.unlink()
