"""A plain function from images to scores, as a model. It gives no gradients."""

import threading
import uuid
from collections.abc import Callable
from typing import Any

import numpy as np

from fbua_jax.errors import InputError, require
from fbua_jax.models.external import scores
from fbua_jax.models.external.interface import External, Feeding


def open_function(
    function: Callable[[np.ndarray], Any],
    feeding: Feeding,
    classes: tuple[str, ...],
    sample: np.ndarray | None,
    name: str | None = None,
) -> External:
    """Open a function that takes float32 images [n, h, w, c] and returns their scores.

    It gets copies, in small batches, one call at a time. `sample` is a few of the user's images.
    """
    name = name or f"The function {getattr(function, '__name__', type(function).__name__)}"
    channels = scores.channels_for(feeding, feeding.preprocessing.channels)
    one_at_a_time = threading.Lock()  # it may not be safe in threads

    def call(images: np.ndarray) -> np.ndarray:
        fed = scores.feed(images, feeding.sides, channels)
        try:
            with one_at_a_time:
                answer = function(fed)
        except Exception as error:  # the user's code
            raise InputError(
                f"{name} fails on float32 NumPy images of shape {list(fed.shape)}, channels "
                f"last: {type(error).__name__}: {scores.one_line(error)}"
            ) from error
        found = _array(name, scores.pick_scores(name, answer, len(classes)))
        return scores.as_rows(name, found, len(fed), len(classes))

    def raw(images: np.ndarray) -> np.ndarray:
        return scores.in_batches(call, images, scores.batch_size(feeding.sides))

    probes = scores.probe_images(feeding.preprocessing.shape, sample)
    reading = scores.read_scores(name, raw(probes), len(classes))

    def predict(images: np.ndarray) -> np.ndarray:
        return reading(raw(images))

    return External(
        fingerprint=uuid.uuid4().hex,  # a function can hide any state, so nothing stored is reused
        predict=predict,
        model=None,
        no_gradient="a plain function gives no gradients",
        random=scores.is_random(predict, probes),
        notes=reading.notes(classes),
    )


def _array(name: str, answer: Any) -> np.ndarray:
    """A copy, as the function may reuse its buffer."""
    if hasattr(answer, "detach"):
        answer = answer.detach().cpu().float().numpy()
    require(answer is not None, f"{name} returned None; it must return the scores.")
    try:
        return np.array(answer, np.float32)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{name} must return an array of scores [images, classes]; it returned "
            f"{type(answer).__name__}: {scores.one_line(error)}"
        ) from error
