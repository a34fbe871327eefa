"""A model's folder: `model.json`, and unfolded weights as an Orbax checkpoint."""

import hashlib
import os
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from pathlib import Path

import jax
import numpy as np

from fbua_jax.core.checkpoints import load_tree, save_tree
from fbua_jax.core.files import fits_format_1, read_json, write_json
from fbua_jax.core.types import Model
from fbua_jax.errors import InputError, require, require_readable_format
from fbua_jax.models.classifiers.aconvnet import PUBLISHED_SIZE
from fbua_jax.models.freezing import freeze
from fbua_jax.models.network import BUILT_IN, Network, build, network_of
from fbua_jax.settings import Preprocessing, Size, as_size

FORMAT = 3  # the newest; a model is saved in the oldest that can describe it
CARD = "model.json"


@dataclass(frozen=True)
class Card:
    """What `model.json` says."""

    architecture: str
    classes: tuple[str, ...]
    size: Size
    preprocessing: Preprocessing
    weights: str  # named by content, so replacing the card replaces the model in one step
    training: dict
    options: dict = field(default_factory=dict)

    def network(self, allow: Collection[str] = (), tuned: bool | None = None) -> Network:
        require(
            self.architecture in {*BUILT_IN, *allow},
            f"This model was made by the code in {self.architecture}, and opening a model never "
            f"runs code unasked. If you trust it, pass --allow {self.architecture} "
            "(in Python, `allow=`).",
        )
        return build(
            self.architecture,
            len(self.classes),
            self.size,
            self.preprocessing,
            tuned,
            **self.options,
        )


def weights_digest(model: Model) -> str:
    """Hash the values of a model's variables."""
    content = hashlib.sha256()
    for leaf in jax.tree.leaves(model.variables):
        content.update(np.asarray(leaf).tobytes())
    return content.hexdigest()


def save(model: Model, folder: str | os.PathLike[str], training: dict | None = None) -> None:
    """Write a model that is not frozen to `folder`. `training` records how it was made."""
    network = network_of(model)
    require(not network.frozen, "Save a model before freezing it: folding loses its statistics.")
    weights = f"weights-{weights_digest(model)[:16]}"
    save_tree(Path(folder, weights), model.variables)
    card = Card(
        network.architecture,
        tuple(model.classes),
        network.size,
        network.preprocessing,
        weights,
        training or {},
        dict(network.options),
    )
    fields = {**asdict(card), "preprocessing": network.preprocessing.saved()}
    write_json(Path(folder, CARD), {"format": _oldest_format(card), **fields})


def _oldest_format(card: Card) -> int:
    """The first format that can describe the model, so that older releases open it if they can."""
    if card.options.get("standardise"):
        return 3
    if isinstance(card.size, tuple) or not fits_format_1(card.preprocessing.saved()):
        return 2
    return 2 if card.architecture == "aconvnet" and card.size < PUBLISHED_SIZE else 1


def read_card(folder: str | os.PathLike[str]) -> Card:
    """Read and check a model's `model.json`."""
    file = Path(folder, CARD)
    require(file.is_file(), f"{folder} is not a model: it has no {CARD}. `fbua train` makes one.")
    try:
        fields = read_json(file)
        require_readable_format(fields.pop("format"), FORMAT, file)
        fields["classes"] = tuple(fields["classes"])
        fields["preprocessing"] = Preprocessing(**fields["preprocessing"])
        fields["size"] = as_size(fields["size"], f"The size in {file}")
        fields["weights"] = Path(fields["weights"]).name
        return Card(**fields)
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{file} is damaged: {error!r}.") from error


def load(
    folder: str | os.PathLike[str],
    *,
    frozen: bool = True,
    allow: Collection[str] = (),
    tuned: bool | None = None,
) -> Model:
    """Open a saved model, by default in inference form. A plug-in's name must be in `allow`."""
    card = read_card(folder)
    network = card.network(allow, tuned)
    variables = jax.device_put(load_tree(Path(folder, card.weights), network.shapes()))
    model = network.bind(variables, card.classes)
    return freeze(model) if frozen else model
