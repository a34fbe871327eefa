"""Writing files so that a kill or a full disk never leaves half of one."""

import errno
import hashlib
import io
import json
import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fbua_jax.core.devices import is_leader

_NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


def cannot_write(path: Path, code: int) -> OSError:
    """The error for a full disk or a folder that may not be written, from the system's `errno`."""
    reason = os.strerror(code)
    way_out = "Free some space" if code in _NO_ROOM else "Check its permissions"
    return OSError(code, f"Cannot write {path}: {reason}. {way_out}, or write somewhere else.")


def write_file(path: Path, content: bytes | str) -> None:
    """Replace the file in one step. Of several hosts, only the first writes."""
    if not is_leader():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with temporary.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise cannot_write(path, error.errno or errno.EIO) from error
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    write_file(path, json.dumps(content, indent=1))


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def fits_format_1(preprocessing: Mapping[str, Any]) -> bool:
    """Whether the fields of a `Preprocessing.saved()` describe a square crop of grey chips."""
    known = preprocessing.keys() <= {"crop", "scale", "mean", "std"}
    return known and isinstance(preprocessing.get("crop", 0), int)


def npz(**arrays: Any) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    return buffer.getvalue()


def read_npz(path: Path) -> dict[str, np.ndarray]:
    with np.load(path, allow_pickle=False) as arrays:
        return dict(arrays)


def files_under(folder: Path) -> list[Path]:
    return sorted(file for file in folder.rglob("*") if file.is_file())


def digest(*files: Path) -> str:
    """A hash of the files' content."""
    hashes = hashlib.sha256()
    for file in files:
        with file.open("rb") as stream:
            hashes.update(hashlib.file_digest(stream, "sha256").digest())
    return hashes.hexdigest()
