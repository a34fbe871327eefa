"""Small models and data, so that the real loops run in moments."""

import csv

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from PIL import Image

from fbua_jax import Batch, Model, Output
from fbua_jax.data import Chips, Scene, Scenes
from fbua_jax.models.layers import Conv, Dropout, max_pool
from fbua_jax.models.yolo import decode, with_priors

CLASSES = ("<b>x", "=1+1", "é $t_[red]")
CROP = 16


class Tiny(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, x, mode):
        x = max_pool(Conv(8, 3, 2)(x, mode), mode)
        x = Dropout(0.1)(Conv(8, 3, depthwise=True)(x, mode), mode)
        return nn.Dense(self.num_classes)(x.reshape(x.shape[0], -1))


class Wide(nn.Module):
    """Wide enough for Winograd's form to pay on a batch, though not on one image."""

    num_classes: int

    @nn.compact
    def __call__(self, x, mode):
        x = Conv(64, 3, activation=jnp.tanh)(Conv(64, 3, 2)(x, mode), mode)
        return nn.Dense(self.num_classes)(x.reshape(len(x), -1))


class Flat(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, x, mode):
        x = Conv(6, 4, 4, padding=0, norm=False)(x, mode)
        return nn.Dense(self.num_classes)(x.reshape(x.shape[0], -1))


class Stepped(Flat):
    """Rounding its input hides its gradient."""

    def __call__(self, x, mode):
        return super().__call__(jnp.round(x * 255) / 255, mode)


def inert(model, delta, batch):
    return jnp.zeros(len(batch))


def _affine(variables, images):
    logits = images.reshape(len(images), -1) @ variables[0] + variables[1]
    return Output(logits, (jnp.maximum(logits, 0),))


def linear(weights, bias=0.0, micro_batch=256):
    bias = np.broadcast_to(bias, weights.shape[1:])
    return Model((np.float32(weights), np.float32(bias)), _affine, micro_batch=micro_batch)


def random_batch(n, side=CROP, classes=3, seed=0):
    rng = np.random.default_rng(seed)
    images = rng.uniform(0.2, 0.8, (n, side, side, 1)).astype(np.float32)
    return Batch(images, rng.integers(classes, size=n, dtype=np.int32))


def chips(per_class, seed=0, side=24):
    """Each class is a faint bar of its own width on noise."""
    rng = np.random.default_rng(seed)
    labels = np.repeat(range(len(CLASSES)), per_class)
    bars = abs(np.arange(side) - side / 2) < np.array([0, 3, 99])[labels, None]
    images = 0.2 + 0.15 * bars[:, :, None, None] + rng.normal(0, 0.05, (len(labels), side, side, 1))
    ids = tuple(f"{i:03}" for i in range(len(labels)))
    return Chips(images.clip(0, 1), labels, ids, CLASSES)


def shortcut_chips(per_class, seed=0, side=24):
    """Each class has a brightness of its own, which is easy to learn and to fake, and a line."""
    plain, middle = chips(per_class, seed, side), np.arange(side) == side // 2
    lines = np.stack(np.broadcast_arrays(0, middle, middle[:, None]))[plain.labels, ..., None]
    noise = np.random.default_rng(seed).normal(0, 0.02, lines.shape)
    images = 0.2 + 0.05 * plain.labels[:, None, None, None] + 0.6 * lines + noise
    return Chips(images.clip(0, 1), plain.labels, plain.ids, CLASSES)


def write_chips(folder, seed, make=chips):
    for offset, (split, per_class) in enumerate({"train": 96, "test": 7}.items()):
        made = make(per_class, 2 * seed + offset)
        for image, label, name in zip(made.images, made.labels, made.ids, strict=True):
            file = folder / split / CLASSES[label] / f"{name}.png"
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.uint8(image[..., 0] * 255)).save(file)
    return folder


def results(out, **wanted):
    with (out / "results.csv").open(encoding="utf-8", newline="") as file:
        return [row for row in csv.DictReader(file) if wanted.items() <= row.items()]


def overriding(*arguments):
    """A command line in which a repeated option replaces its earlier values."""
    option, values = "", {"": []}
    for argument in map(str, arguments):
        if argument.startswith("--"):
            option, values[argument] = argument, []
        values[option].append(argument)
    return [argument for group in values.values() for argument in group]


class Spotter(nn.Module):
    """A detector with one head."""

    num_classes: int
    detects = True

    @nn.compact
    def __call__(self, x, mode):
        for features in 8, 16, 16:
            x = Conv(features, 3, 2)(x, mode)
        raw = Conv(3 * (5 + self.num_classes), 3, norm=False, activation=None)(x, mode)
        return decode(*with_priors(raw, jnp.array([[8.0, 8], [16, 8], [8, 16]]), 8))


def scenes(count, seed=0, shape=(40, 64)):
    """Bright rectangles on faint noise. Every fifth scene has none."""
    rng, items = np.random.default_rng(seed), []
    for number in range(count):
        image, boxes = rng.uniform(0.1, 0.3, shape), []
        for half in range(2 * (number % 5 > 0)):
            (left, top), (width, height) = rng.integers(2, 16, 2), rng.integers(7, 15, 2)
            left += 32 * half
            image[top : top + height, left : left + width] += 0.5
            boxes.append([left, top, left + width, top + height, 0])
        items.append(Scene(f"{seed}-{number}", np.round(image * 255) / 255, boxes))
    return Scenes(tuple(items), ("ship",))


def write_yolo(folder, splits):
    for split, made in splits.items():
        for part in "images", "labels":
            (folder / part / split).mkdir(parents=True)
        for scene in made.items:
            picture = Image.fromarray(np.uint8(np.rint(scene.image * 255)))
            picture.save(folder / "images" / split / f"{scene.id}.png")
            corners = scene.boxes[:, :4].reshape(-1, 2, 2) / picture.size
            lines = np.c_[scene.boxes[:, 4], corners.mean(1), corners[:, 1] - corners[:, 0]]
            np.savetxt(folder / "labels" / split / f"{scene.id}.txt", lines, "%g")
    return folder


def darken(key, model, batch, eps):
    """A user's per-image attack, which ignores its budget."""
    return batch.images / 2
