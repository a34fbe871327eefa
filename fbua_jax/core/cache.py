"""The user's cache folder, which only saves time: every command works without it."""

import tempfile
from pathlib import Path

import platformdirs


def cache_folder(name: str) -> Path | None:
    """Make a folder in the user's cache, or return nothing if it cannot be written."""
    folder = platformdirs.user_cache_path("fbua-jax") / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder):
            return folder
    except OSError:
        return None
