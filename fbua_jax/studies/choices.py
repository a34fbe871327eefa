"""Options that the studies read alike."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from fbua_jax import attacks, perturbations
from fbua_jax.core.plugins import is_plugin
from fbua_jax.core.threat import Threat
from fbua_jax.errors import require
from fbua_jax.perturbations import Perturbation
from fbua_jax.report.results import CLEAN
from fbua_jax.settings import Norm, check_seed, parse_eps, show_eps

_ROUNDING = 1 + 1e-3  # a file made at 16/255 may be scored at 0.0627


def budgets(texts: Sequence[str]) -> tuple[float, ...]:
    require(texts, "--eps needs a budget, such as 16/255.")
    return tuple({show_eps(budget): budget for budget in map(parse_eps, texts)}.values())


def sweep(texts: Sequence[str], usual: Sequence[float], eps: float) -> tuple[float, ...]:
    """The budgets asked for, or the usual ones, and `eps`."""
    asked = [parse_eps(text, "--budgets") for text in texts] or usual
    return tuple(sorted({eps, *[own for own in asked if show_eps(own) != show_eps(eps)]}))


def seeds(asked: Sequence[int]) -> tuple[int, ...]:
    return tuple(dict.fromkeys(map(check_seed, asked)))


def attack_names(asked: Sequence[str], usual: Sequence[str]) -> tuple[str, ...]:
    """Built-in names replace the usual attacks; plug-ins alone join them."""
    names = tuple(dict.fromkeys((*usual, *asked) if all(map(is_plugin, asked)) else asked))
    require_distinct("attacks", names)
    return names


def files(
    paths: Sequence[Path], eps: Sequence[float], norm: Norm, crop: int, enlarged: int | None = None
) -> dict[str, Perturbation]:
    """By stem. `meta["eps"]` becomes the least of `eps` that holds the perturbation."""
    paths = list(dict.fromkeys(paths))
    require_distinct("perturbations", [CLEAN, *attacks.CONTROLS, *[path.stem for path in paths]])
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
        made_for = stated.get("crop", len(delta)) if isinstance(stated, dict) else len(delta)
        require(
            made_for == crop or len(delta) == enlarged,
            f"{path} is for images of {made_for} px, but those of this run have {crop} "
            "(--crop for chips, --size for scenes).",
        )
        found[path.stem] = Perturbation(delta, meta | {"eps": min(enough)})
    return found


def file_name(*parts: str) -> str:
    """Safe on every file system."""
    return re.sub(r"[^\w-]+", "-", "-".join(filter(None, parts)))


def require_distinct(kind: str, names: Iterable[str]) -> None:
    seen = set()
    for name in names:
        stem = file_name(name).casefold()
        require(stem not in seen, f"Two {kind} would be listed as '{stem}'. Rename one.")
        seen.add(stem)
