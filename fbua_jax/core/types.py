"""The types that every loop shares."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import count
from operator import is_
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import GetAttrKey
from jaxtyping import Array, Float, Int, PRNGKeyArray

Images = Float[Array, "n h w c"]
Delta = Float[Array, "h w c"]
Shape = tuple[int, ...]
Progress = Callable[[int, int], None]  # told the steps done and the steps in all


def silent(done: int, steps: int) -> None:
    """A `Progress` that shows nothing."""


class Output(NamedTuple):
    """Scores, and the activations after the non-linearity of each convolution."""

    logits: Array  # [n, classes]; a detector's are [n, priors, objectness and then classes]
    features: tuple[Array, ...] = ()
    boxes: Float[Array, "n priors 4"] | None = None  # left, top, right, bottom, in pixels
    priors: Float[Array, "priors fields"] | None = None  # x, y, an anchor's sides if any, stride


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Batch:
    """Images in [0, 1]. `mask` is false on padding rows; `clean` caches clean logits.

    For a tuple of models, `clean` is a tuple too.
    """

    images: Any  # float32 [n, h, w, c]; like the rest, a JAX or a NumPy array
    labels: Any  # int [n]; or boxes, float32 [n, most, 5], whose last column is the class or −1
    mask: Any = None  # bool [n]
    ids: Any = None  # int [n]
    clean: Any = None
    extent: Any = None  # int [n, 2]: the height and width in use, the rest being letterbox

    def __len__(self) -> int:
        return len(self.images)

    @property
    def weights(self) -> Float[Array, " n"]:
        """One for a real row, zero for padding."""
        return jnp.ones(len(self)) if self.mask is None else jnp.asarray(self.mask, jnp.float32)

    @property
    def inside(self) -> Float[Array, "n h w 1"]:
        """One on a picture's pixels, zero on its letterbox."""
        if self.extent is None:
            return jnp.ones((*self.images.shape[:3], 1))
        rows, columns = (
            jnp.arange(self.images.shape[1 + axis])[None] < self.extent[:, axis, None]
            for axis in (0, 1)
        )
        return jnp.float32(rows[:, :, None, None] & columns[:, None, :, None])

    def keys(self, key: PRNGKeyArray) -> PRNGKeyArray:
        """One for each image, from its id, so that its draws do not depend on its batch."""
        ids = jnp.arange(len(self)) if self.ids is None else self.ids
        return jax.vmap(jax.random.fold_in, (None, 0))(key, ids)

    def plus(self, deltas: Array) -> Images:
        """Add [1 or n, h, w, c] to the pictures and clip. The letterbox stays as it is."""
        deltas = deltas if self.extent is None else deltas * self.inside
        flat = deltas.reshape(len(deltas), -1)
        if len(flat) == 1:  # as a product, whose gradient XLA sums thirty times faster
            flat = jnp.matmul(jnp.ones((len(self), 1)), flat, precision="highest")
        moved = self.images.reshape(len(self), -1) + flat
        return jnp.clip(moved, 0, 1).reshape(self.images.shape)

    def padded(self, multiple: int, axis: int = 0) -> Self:
        """Fill up to a multiple of `multiple` rows with masked copies of the last row."""
        shape = self.images.shape[: axis + 1]
        rows = np.arange(shape[-1] + -shape[-1] % multiple)
        if len(rows) == shape[-1]:
            return self
        masked = replace(self, mask=jnp.ones(shape, bool)) if self.mask is None else self
        grown = jax.tree.map(lambda x: jnp.take(x, rows, axis, mode="clip"), masked)
        return replace(grown, mask=jnp.where(rows < shape[-1], grown.mask, False))

    def chunked(self, size: int) -> Self:
        """The same rows as [chunks, at most `size`, ...], ready to scan over."""
        chunks = -(-len(self) // size)
        return jax.tree.map(lambda x: x.reshape(chunks, -1, *x.shape[1:]), self.padded(chunks))

    def map(self, function: Callable[[Self], Array], size: int) -> Array:
        """`function`, whose result has a row for each image, on at most `size` rows at a time."""
        rows = jax.lax.map(function, self.chunked(size))
        return rows.reshape(-1, *rows.shape[2:])[: len(self)]


@dataclass(frozen=True)
class Mode:
    """How a network is run. Its layers take it as their second argument."""

    train: bool = False
    tuned: bool = True
    weights: Float[Array, " n"] | None = None  # training: zero on padding rows
    keys: Any = None  # training: one an image, so sharding changes nothing
    axis_name: str | None = None  # training: the devices that share batch statistics
    features: list[Array] = field(default_factory=list)  # filled during the pass, in order
    draws: Iterator[int] = field(default_factory=count)  # numbers the layers that use `keys`
    dtype: Any = jnp.float32  # of activations, and of what products read


class Cache(NamedTuple):
    """Something that holds for a model's variables, and the very arrays that it holds for."""

    content: Any
    sources: list

    def valid_for(self, variables: Any) -> Any:
        """The content, or None if these are other variables."""
        leaves = jax.tree.leaves(variables)
        same = len(leaves) == len(self.sources) and all(map(is_, leaves, self.sources, strict=True))
        return self.content if same else None


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True)
class Model:
    """Arrays, and a hashable function `apply(variables, images) -> Output`.

    The variables may be replaced or edited at any time, also inside `jit`: whatever `freeze` has
    cached is used only while they are the arrays that it saw.
    """

    variables: Any
    apply: Callable[[Any, Images], Output]
    classes: tuple[str, ...] = ()
    micro_batch: int = 256  # images run at once
    cache: Cache | None = field(default=None, repr=False, compare=False)
    origin: Cache | None = field(default=None, repr=False, compare=False)  # before `freeze`

    def __call__(self, images: Images) -> Output:
        cached = self.cached
        return self.apply({**self.variables, **cached} if cached else self.variables, images)

    @property
    def cached(self) -> dict | None:
        """The cached collections, unless the variables have changed since."""
        return self.cache and self.cache.valid_for(self.variables)

    @property
    def unfrozen(self) -> Model:
        """The model that this one was frozen from, unless the variables have changed since."""
        origin = self.origin and self.origin.valid_for(self.variables)
        return replace(origin, classes=self.classes) if origin else self

    def with_cache(self, collections: dict | None) -> Self:
        """The same model, which passes `collections` to `apply` along with its variables."""
        cache = Cache(collections, jax.tree.leaves(self.variables)) if collections else None
        return replace(self, cache=cache)

    def tree_flatten_with_keys(self) -> tuple[tuple, tuple]:
        arrays = (GetAttrKey("variables"), self.variables), (GetAttrKey("cached"), self.cached)
        return arrays, (self.apply, self.classes, self.micro_batch)

    @classmethod
    def tree_unflatten(cls, structure: tuple, arrays: tuple) -> Self:
        variables, cached = arrays
        return cls(variables, *structure).with_cache(cached)


Models = Model | tuple[Model, ...]


def members(model: Models) -> tuple[Model, ...]:
    """The models of an ensemble, or a lone one, as a tuple."""
    return model if isinstance(model, tuple) else (model,)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class State:
    """What a universal attack carries. Budget and key are arrays, so they vmap."""

    delta: Delta
    eps: Float[Array, ""]
    key: PRNGKeyArray
    count: Int[Array, ""]
    memory: Any = None  # whatever else it needs, such as an optimiser's moments


class Info(NamedTuple):
    """Diagnostics of one step."""

    loss: Float[Array, ""]
    gradient: Delta | None = None


class PerImage(Protocol):
    """An attack that gives each image a change of its own, and returns the changed images."""

    def __call__(self, key: PRNGKeyArray, model: Model, batch: Batch, eps: Any) -> Images: ...


class Init(Protocol):
    def __call__(self, key: PRNGKeyArray, shape: Shape, eps: Any = None) -> State: ...


class Step(Protocol):
    def __call__(
        self, state: State, model: Models, batch: Batch, axis_name: str | None = None
    ) -> tuple[State, Info]: ...


class Attack(NamedTuple):
    """A universal attack: two pure functions, and when the crafting loop stops calling them."""

    init: Init
    step: Step
    steps: int | None = None  # a fixed number of steps, in place of passes over the chips
    goal: float | None = None  # stop once this share of the crafting chips is fooled
    balance: tuple[int, ...] = ()  # labels that fill half of each batch
    replicated: bool = False  # every device does the same work, so more of them gain nothing
