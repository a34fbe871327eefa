"""What the files that we export say about their classes and input."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from fbua_jax.errors import InputError
from fbua_jax.settings import Preprocessing

_KEY = "fbua"


def describe(model: onnx.ModelProto, classes: Sequence[str], preprocessing: Preprocessing) -> None:
    """Write the description into `model`. The mean and deviation are inside its graph."""
    fields = {name: x for name, x in preprocessing.saved().items() if name not in ("mean", "std")}
    model.metadata_props.add(key=_KEY, value=json.dumps({"classes": classes, **fields}))


def description(path: Path) -> dict[str, Any]:
    """The `classes` and `preprocessing` of a file that we exported; nothing for any other."""
    try:
        model = onnx.load(path, "protobuf", load_external_data=False)
    except DecodeError, OSError:
        return {}  # opening it says what is wrong
    text = {item.key: item.value for item in model.metadata_props}.get(_KEY)
    if text is None:
        return {}
    try:
        fields = json.loads(text)
        classes = tuple(map(str, fields.pop("classes")))
        return {"classes": classes, "preprocessing": Preprocessing(**fields)}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} describes its input in a way that this release cannot read ({error}). "
            f"Upgrade fbua-jax, or remove the key '{_KEY}' from the file's metadata."
        ) from error
