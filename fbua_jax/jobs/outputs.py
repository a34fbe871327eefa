"""Putting a run's files in `--out` without touching anything of the user's."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from fbua_jax.core.devices import is_leader
from fbua_jax.core.files import files_under, read_json, write_file, write_json
from fbua_jax.errors import InputError, require, require_readable_format
from fbua_jax.models.saved import CARD, read_card
from fbua_jax.report import page
from fbua_jax.report.blocks import Report
from fbua_jax.report.results import Row, to_csv

FORMAT = 1
STUDY_FILES = "results.csv", "predictions.npz", "report.html"
EXPORTS = "model.safetensors", "model.onnx"
OF_A_REPORT = "report.html", "summary.json", "figures/", "tables/", "images/"
OF_A_MODEL = "weights-", CARD, *EXPORTS
_LIST = ".fbua.json"


def check_free(out: Path, names: Iterable[str]) -> set[str]:
    """Refuse to replace a file that no earlier run wrote. Returns those that earlier runs did."""
    require(out.is_dir() or not out.exists(), f"--out {out} is a file; name a folder.")
    ours = _written(out / _LIST)
    for name in names:
        require_replaceable(out / name, name in ours)
    return ours


def require_replaceable(file: Path, ours: bool) -> None:
    require(
        ours or not file.exists(),
        f"{file} was not written by fbua, and would be replaced. Move it, or choose another --out.",
    )


def require_kept(out: Path, inputs: Iterable[Path], sweep: tuple[str, ...]) -> None:
    """Refuse an `out` in which a run would replace or remove what it has read."""
    swept = tuple(f"{out.resolve().as_posix()}/{prefix}" for prefix in sweep)
    for path in inputs:
        file = path / CARD if (path / CARD).exists() else path
        require(
            not f"{file.as_posix()}/".startswith(swept),
            f"--out {out} holds {path}, which would be replaced. Choose another --out.",
        )


def publish(out: Path, files: Mapping[str, bytes | str], sweep: tuple[str, ...] = ()) -> None:
    """Write `files` in order, then remove what earlier runs left under the prefixes in `sweep`."""
    if not is_leader():
        return
    out.mkdir(parents=True, exist_ok=True)
    with FileLock(out / ".fbua.lock"):
        ours = check_free(out, files) | set(files)
        # Listed first, so that a run killed below still owns what it wrote.
        write_json(out / _LIST, {"format": FORMAT, "files": sorted(ours)})
        for name, content in files.items():
            write_file(out / name, content)
        stale = {name for name in ours - set(files) if name.startswith(sweep)}
        for name in stale:
            _remove(out, Path(name))
        write_json(out / _LIST, {"format": FORMAT, "files": sorted(ours - stale)})


class Results(NamedTuple):
    """All that a study or an audit writes."""

    report: Report
    rows: Sequence[Row]
    files: Mapping[str, bytes | str]
    sweep: tuple[str, ...] = ()  # further prefixes under which an earlier run's files are stale
    inputs: tuple[Path, ...] = ()  # what the run has read

    def save(self, out: Path) -> None:
        require_kept(out, self.inputs, (*OF_A_REPORT, *self.sweep))
        every = {"results.csv": to_csv(self.rows), **self.files, **page.render(self.report)}
        publish(out, every, (*OF_A_REPORT, *self.sweep))


def model_files(folder: Path) -> dict[str, bytes | str]:
    """Read a saved model's files, the card last, so that a copy is whole at every moment."""
    paths = [*files_under(folder / read_card(folder).weights), folder / CARD]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def _written(file: Path) -> set[str]:
    if not file.exists():
        return set()
    try:
        fields = read_json(file)
        version, names = fields["format"], set(fields["files"])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{file} is damaged. Choose another --out.") from error
    require_readable_format(version, FORMAT, file)
    return {name for name in names if ".." not in Path(name).parts}


def _remove(out: Path, name: Path) -> None:
    (out / name).unlink(missing_ok=True)
    with suppress(OSError):  # a folder that still holds something stays
        for folder in name.parents[:-1]:
            (out / folder).rmdir()
