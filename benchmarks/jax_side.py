"""Our side of the benchmark: the steps that the commands run, through the same functions."""

from collections.abc import Callable

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from fbua_jax import Batch, Model, Threat, attacks, compile_step, evaluate, models, train
from fbua_jax.devices import replicate
from fbua_jax.settings import Recipe


def random_model(name: str, size: int) -> Model:
    """Random everywhere, so that no zero gain or unit variance hides a layer from a comparison."""
    rng, network = np.random.default_rng(0), models.build(name, 10, size)

    def draw(path: tuple, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        if path[-1].key == "kernel":
            return rng.standard_normal(leaf.shape, np.float32) * (leaf.shape[-1] / leaf.size) ** 0.5
        centre = path[-1].key in ("scale", "var")
        return (centre + rng.uniform(-0.1, 0.1, leaf.shape)).astype(np.float32)

    return network.bind(jax.tree.map_with_path(draw, network.shapes()), ())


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


def prepare(work: str, model: Model, images: np.ndarray, labels: np.ndarray) -> Callable[[], int]:
    """A function that does some of the work, waits for it, and returns the images done."""
    key = jax.random.key(0)
    if work == "training":
        state = train.start(model, Recipe())
        step, count = train.compile_steps(models.network_of(model), Recipe()), train.STEPS_PER_CALL
        batches = Batch(np.stack([images] * count), np.stack([labels] * count))
        inputs = key, np.full(count, 1e-4, np.float32), batches

        def run_training() -> int:
            nonlocal state
            state = jax.block_until_ready(step(state, *inputs))
            return count * len(images)

        return run_training
    frozen, attack = replicate(models.freeze(model)), attacks.df_uap(Threat())
    delta, attack_step = attack.init(key, images.shape[1:]), compile_step(attack.step)

    def run_attack() -> int:
        nonlocal delta
        delta, _ = jax.block_until_ready(attack_step(delta, frozen, Batch(images, labels)))
        return len(images)

    return run_attack


def logits(model: Model, images: np.ndarray) -> np.ndarray:
    return evaluate.predictor(models.freeze(model))(images)
