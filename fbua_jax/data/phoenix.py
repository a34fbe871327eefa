"""MSTAR's raw files: a text header, then big-endian float32 magnitudes, then phases."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fbua_jax.errors import InputError

MAX_HEADER_BYTES = 16_384  # real headers have about 2,000


@dataclass(frozen=True)
class Header:
    target: str
    serial: str
    depression: int
    shape: tuple[int, int]
    offset: int
    """Where the magnitudes start, in bytes."""


def read_header(file: Path) -> Header:
    """Parse the header, and check that the file is as long as the header says."""
    try:
        with file.open("rb") as stream:
            text, end, _ = stream.read(MAX_HEADER_BYTES).partition(b"[EndofPhoenixHeader]")
        if not (end and text.lstrip().startswith(b"[PhoenixHeaderVer")):
            raise ValueError("it has no complete Phoenix header")
        fields = dict(re.findall(r"^(\w+)=[ \t]*(\S+)", text.decode("latin-1"), re.MULTILINE))
        rows, columns = int(fields["NumberOfRows"]), int(fields["NumberOfColumns"])
        offset = int(fields["PhoenixHeaderLength"]) + int(fields.get("native_header_length", 0))
        if min(rows, columns) < 1 or offset < len(text + end):
            raise ValueError("its header gives impossible sizes")
        size, expected = file.stat().st_size, offset + 8 * rows * columns
        if size < expected:
            raise ValueError(f"it has {size:,} bytes where its header promises {expected:,}")
        depression = round(float(fields["DesiredDepression"]))
        serial = fields.get("TargetSerNum", "").lower()
        return Header(fields["TargetType"], serial, depression, (rows, columns), offset)
    except (KeyError, OSError, OverflowError, ValueError) as error:
        reason = f"its header lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"Cannot read {file} as a raw MSTAR chip: {reason}. Replace or remove the file."
        ) from error


def read_magnitudes(file: Path, header: Header) -> NDArray[np.float32]:
    rows, columns = header.shape
    values = np.fromfile(file, ">f4", rows * columns, offset=header.offset)
    return values.astype(np.float32).reshape(rows, columns)


def white_level(magnitudes: NDArray[np.float32]) -> float:
    """The magnitude that the public JPEG of this chip shows as white.

    Their contrast stretch spans the distance from the fullest bin of the chip's 8-bit histogram
    to the first of its emptiest. A histogram unlike a radar's, whose emptiest bin comes first,
    is left unstretched.
    """
    peak, spread = float(magnitudes.max()), float(np.ptp(magnitudes))
    if not spread:
        return peak or 1
    levels = np.rint((magnitudes - magnitudes.min()) / spread * 255).astype(int)
    counts = np.bincount(levels.ravel(), minlength=256)
    span = int(counts.argmin() - counts.argmax())
    return peak * span / 255 if span > 0 else peak
