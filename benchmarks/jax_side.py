"""Our side of the benchmark: the steps that the commands run, through the same functions."""

from collections.abc import Callable
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from sides import ANCHOR, Run, Task

from fbua_jax import Batch, Model, Threat, attacks, compile_step, evaluate, models, train
from fbua_jax.attacks.crafting import craft
from fbua_jax.core.devices import replicate, split_cores
from fbua_jax.data import Chips
from fbua_jax.evaluate import classify
from fbua_jax.settings import Recipe


def random_model(name: str, size: int) -> Model:
    """Random everywhere, so that no zero gain or unit variance hides a layer from a comparison."""
    rng, classes = np.random.default_rng(0), tuple("s" if name == "yolov3" else "0123456789")
    network = models.build(name, len(classes), size, **{"width": 0.25} if name == "yolov3" else {})

    def draw(path: tuple, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        if path[-1].key == "kernel":
            return rng.standard_normal(leaf.shape, np.float32) * (leaf.shape[-1] / leaf.size) ** 0.5
        centre = {"scale": 1, "var": 1, "sides": ANCHOR}.get(path[-1].key, 0)
        return (centre + rng.uniform(-0.1, 0.1, leaf.shape)).astype(np.float32)

    return network.bind(jax.tree.map_with_path(draw, network.shapes()), classes)


def weights_in_order(model: Model) -> list[np.ndarray]:
    """Layer by layer as they run: kernel or scale, bias, mean, variance."""
    network, paths = models.network_of(model), []

    def trace_init() -> None:
        # Inside a trace, Linen's dictionaries still have the order in which they were filled.
        paths.extend(flatten_dict(network.init(jax.random.key(0))["params"]))

    jax.eval_shape(trace_init)
    params = flatten_dict(model.variables["params"])
    statistics = flatten_dict(model.variables.get("batch_stats", {}))
    arrays = []
    for path in paths:
        arrays.append(params[path])
        if path[-1] == "bias" and (*path[:-1], "mean") in statistics:
            arrays += [statistics[*path[:-1], name] for name in ("mean", "var")]
    return list(map(np.asarray, arrays))


def start(work: str) -> None:
    """As the commands do: each core is a device, but for work that is done on one."""
    if work not in ("training", "deepfool_uap"):
        split_cores()


def product() -> Run:
    square, times = jnp.ones((2048, 2048)), jax.jit(jnp.matmul)
    return _counting(lambda: times(square, square), 1)


def prepare(task: Task) -> Run:
    model, key = random_model(task.model, task.images.shape[1]), jax.random.key(0)
    if task.work == "training":
        return _training(model, task)
    frozen, batch = replicate(models.freeze(model, task.precision)), Batch(task.images, task.labels)
    if task.work in ("df_uap", "deepfool_uap"):
        attack = attacks.named(task.work, Threat())
        state, step = attack.init(key, task.images.shape[1:]), compile_step(attack.step)
        batches = [batch] * (_steps(task) if task.work == "df_uap" else 1)
        return _counting(
            lambda: reduce(lambda state, batch: step(state, frozen, batch)[0], batches, state),
            sum(map(len, batches)),
        )
    by_row = {
        "inference": classify.logits_of,
        "noe": evaluate.attacking(attacks.noe(rounds=1), key, Threat().eps),
        "deepfool": _deepfool,
    }
    run = evaluate.runner(by_row[task.work], frozen)
    # `runner` works in whole calls, so the batch is repeated to fill them.
    size = evaluate.call_size(frozen, *task.images.shape[1:3])
    rows = np.arange(len(batch) + -len(batch) % size) % len(batch)
    batch = Batch(task.images[rows], task.labels[rows])
    return _counting(lambda: run(batch), len(batch))


def whole_cosine_uap(task: Task) -> None:
    model = models.freeze(random_model(task.model, task.images.shape[1]), task.precision)
    chips = Chips(task.images, task.labels, tuple(map(str, range(len(task.labels)))), model.classes)
    craft(attacks.cosine_uap(Threat()), model, chips, Threat())


def _deepfool(model: Model, batch: Batch) -> jax.Array:
    return jax.lax.map(lambda row: attacks.deepfool(model, *row), (batch.images, batch.labels))


def _steps(task: Task) -> int:
    """Steps between waits. The commands never let the devices wait, but a turn must be short."""
    return 4 if task.images.shape[1] < 128 else 1


def _training(model: Model, task: Task) -> Run:
    state, count = train.start(model, Recipe()), _steps(task)
    steps = train.compile_steps(models.network_of(model), Recipe(precision=task.precision))
    batches = Batch(np.stack([task.images] * count), np.stack([task.labels] * count))

    def run() -> train.TrainState:
        nonlocal state
        state = steps(state, jax.random.key(0), np.full(count, 1e-4, np.float32), batches)
        return state

    return _counting(run, count * len(task.images))


def _counting(work: Callable[[], object], images: int) -> Run:
    def run() -> int:
        jax.block_until_ready(work())
        return images

    return run


def logits(model: Model, images: np.ndarray) -> np.ndarray:
    return evaluate.predictor(models.freeze(model))(images)
