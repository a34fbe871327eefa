"""Read the options that several commands share: budgets, seeds, attacks and files."""

import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from fbua_jax import attacks, perturbations
from fbua_jax.attacks import Method
from fbua_jax.core.plugins import is_plugin
from fbua_jax.core.threat import Threat
from fbua_jax.core.types import Shape
from fbua_jax.errors import require
from fbua_jax.report.results import WORST_CASE
from fbua_jax.settings import FITS, Norm, as_size, check_seed, parse_eps, show_eps, sides

_ROUNDING = 1 + 1e-3  # a file made at 16/255 may be scored at 0.0627


def budgets(texts: Sequence[str]) -> tuple[float, ...]:
    """Read `--eps`, without repeats."""
    require(texts, "--eps needs a budget, such as 16/255.")
    return tuple({show_eps(budget): budget for budget in map(parse_eps, texts)}.values())


def sweep(texts: Sequence[str], usual: Sequence[float], eps: float) -> tuple[float, ...]:
    """The budgets asked for, or the usual ones, and `eps`."""
    asked = [parse_eps(text, "--budgets") for text in texts] or usual
    return tuple(sorted({eps, *[other for other in asked if show_eps(other) != show_eps(eps)]}))


def seeds(asked: Sequence[int]) -> tuple[int, ...]:
    return tuple(dict.fromkeys(map(check_seed, asked)))


def methods(asked: Sequence[str], usual: Sequence[str]) -> dict[str, Method]:
    """Find a study's attacks. Built-in names replace the usual ones; plug-ins alone join them."""
    names = dict.fromkeys((*usual, *asked) if all(map(is_plugin, asked)) else asked)
    require_distinct("attacks", names)
    found = {name: attacks.find(name) for name in names}
    return {name: method for name, method in found.items() if method.kind != "control"}


def files(
    paths: Sequence[Path], eps: Sequence[float], norm: Norm, shapes: Collection[Shape]
) -> dict[Method, float]:
    """Open perturbations made for images of one of `shapes`, each with the least budget it fits."""
    paths = list(dict.fromkeys(paths))
    taken = [attacks.CLEAN.name, WORST_CASE, *attacks.CONTROLS]
    require_distinct("perturbations", [*taken, *[path.stem for path in paths]])
    found = {}
    for path in paths:
        delta, meta = perturbations.load(path)
        used = float(Threat(norm=norm).measure(delta))
        enough = [budget for budget in eps if used <= budget * _ROUNDING]
        require(
            enough,
            f"{path} uses {show_eps(used)} in the {norm} norm, more than the budget of "
            f"{show_eps(max(eps))}. Raise --eps, or check the norm.",
        )
        stated = meta.get("preprocessing")
        sizes = map(stated.get, FITS) if isinstance(stated, dict) else ()
        size = next(filter(None, sizes), None)  # δ may be enlarged from it
        made_for = (*sides(as_size(size, "A chip")), delta.shape[2]) if size else delta.shape
        require(
            made_for in shapes or delta.shape in shapes,
            f"{path} is for images of {' × '.join(map(str, made_for))}, but those of this run are "
            f"{' × '.join(map(str, min(shapes)))} (--crop for chips, --size for scenes).",
        )
        found[attacks.from_file(path.stem, delta)] = min(enough)
    return found


def file_name(*parts: str) -> str:
    """Join the parts into a name that is safe on every file system."""
    return re.sub(r"[^\w-]+", "-", "-".join(filter(None, parts)))


def require_distinct(kind: str, names: Iterable[str]) -> None:
    seen = set()
    for name in names:
        stem = file_name(name).casefold()
        require(stem not in seen, f"Two {kind} would be listed as '{stem}'. Rename one.")
        seen.add(stem)
