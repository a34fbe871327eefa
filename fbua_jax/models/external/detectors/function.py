"""A plain function from images to boxes, as a detector. It gives no gradients."""

import threading
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fbua_jax.errors import InputError, require
from fbua_jax.models.external import scores
from fbua_jax.models.external.detectors import decoding
from fbua_jax.models.external.detectors.interface import Detector, Request
from fbua_jax.models.external.detectors.letterbox import USUAL_SIZE


def open_function(function: Callable[[np.ndarray], Any], name: str, request: Request) -> Detector:
    """Open a function that takes float32 images [1, h, w, c] and returns a list of their boxes.

    An image's boxes are an array of rows (left, top, right, bottom, score and any class), or a
    dictionary of `boxes`, `scores` and any `labels`.
    """
    require(not request.size, f"{name} gets scenes at their own size: drop --size, or pass --tile.")
    classes = request.classes_of(name, ())
    channels = scores.Channels(1, request.channels or 1, request.mean, request.std)
    one_at_a_time = threading.Lock()  # it may not be safe in threads

    def detections(picture: np.ndarray) -> np.ndarray:
        fed = channels(picture[None, ..., None])
        with one_at_a_time:
            try:
                answer = function(fed)
            except Exception as error:  # the user's code
                raise InputError(
                    f"{name} fails on float32 NumPy images of shape {list(fed.shape)}, channels "
                    f"last: {type(error).__name__}: {scores.one_line(error)} For colour, pass "
                    "--channels 3."
                ) from error
            is_listed = isinstance(answer, list | tuple) or getattr(answer, "ndim", 0) == 3
            if not is_listed or len(answer) != 1:
                raise decoding.unreadable(f"For one image, {name}", answer)
            rows = decoding.as_rows(name, answer[0])
        return decoding.checked(name, rows, picture.shape, len(classes))

    def find(pictures: Sequence[np.ndarray]) -> list[np.ndarray]:
        return list(map(detections, pictures))

    find(request.sample)
    return Detector(
        fingerprint=uuid.uuid4().hex,  # a function can hide any state, so nothing stored is reused
        find=find,
        classes=classes,
        side=USUAL_SIZE,
        feeding="each scene as it is",
        no_gradient="a plain function gives no gradients",
        notes=channels.notes,
    )
