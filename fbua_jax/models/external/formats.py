"""Tells what kind of model file something is, without PyTorch and without running any of it."""

import zipfile
from pathlib import Path

_OLD_TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_BUILD = "a function that returns the module, as --model package.module:build"
_KERAS = (
    "Export it with model.export('model.onnx', format='onnx'), or name a function from images to "
    "scores as --model package.module:predict."
)
_ADVICE = {
    "checkpoint": (
        "is a PyTorch checkpoint, which holds weights and not the model's code. Name "
        f"{_BUILD}, and pass this file as --weights; or export the model to ONNX."
    ),
    "safetensors": (
        "is a safetensors file, which holds weights and not the model's code. Name "
        f"{_BUILD}, and pass this file as --weights; or export the model to ONNX."
    ),
    "old checkpoint": (
        "is in PyTorch's old, non-zip format, which cannot be read without running code in it. "
        "If you trust it, save it again with torch.save(torch.load(FILE, weights_only=False), "
        f"NEW_FILE). Pass that as --weights, with {_BUILD}."
    ),
    "torchscript": (
        "is a TorchScript archive, which today's PyTorch no longer opens. With the PyTorch that "
        "made it, export it to ONNX; or save its state_dict(), and pass that as --weights with "
        f"{_BUILD}."
    ),
    "exported program": (
        "is a torch.export program, and opening one can run code in it. If you trust it, return "
        "torch.export.load(FILE) from a function, and name that as --model package.module:build."
    ),
    "keras": f"is a Keras model. {_KERAS}",
    "hdf5": f"is an HDF5 file, as Keras saves a model. {_KERAS}",
    "tflite": "is a TensorFlow Lite model. Convert it to ONNX, as tf2onnx does.",
    "pickle": (
        "is a pickle, and opening one runs code in it. If you trust it, load it in a module of "
        "your own, and name a function from images to scores as --model package.module:predict."
    ),
}
_ZIP_MEMBERS = {  # in order, as a TorchScript archive has a data.pkl too
    "constants.pkl": "torchscript",
    "archive_format": "exported program",
    "data.pkl": "checkpoint",
    "model.weights.h5": "keras",
}


def file_format(file: Path) -> str | None:
    """The kind of file, by its content. None for any other, such as ONNX."""
    with file.open("rb") as stream:
        head = stream.read(32)
    if head.startswith(b"PK\3\4") and zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            names = {name.rpartition("/")[2] for name in archive.namelist()}
        return next((kind for name, kind in _ZIP_MEMBERS.items() if name in names), None)
    if head[8:9] == b"{" and int.from_bytes(head[:8], "little") < file.stat().st_size:
        return "safetensors"
    if head[:2] in {b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5"}:
        return "old checkpoint" if _OLD_TORCH_MAGIC in head else "pickle"
    if head.startswith(b"\x89HDF"):
        return "hdf5"
    return "tflite" if head[4:8] == b"TFL3" else None


def what_is(file: Path) -> str | None:
    """A message that says what a model file is and what to do with it; None if it may be ONNX."""
    kind = file_format(file) if file.is_file() else None
    return f"{file} {_ADVICE[kind]}" if kind else None
