"""Run by test_devices.py under several layouts: `device_worker.py OUT [HOST:PORT PROCESS]`."""

import sys
from functools import partial

import jax
import numpy as np
import optax
import toys

from fbua_jax import Threat, attacks, compile_step, evaluate, models, train
from fbua_jax.core import devices
from fbua_jax.settings import Hardening, Recipe

if sys.argv[2:]:
    devices.join_hosts(sys.argv[2], 2, int(sys.argv[3]))

key, found = jax.random.key(0), {}
model = models.create("toys:Tiny", key, 3, toys.CROP)
frozen, shape = models.freeze(model), (toys.CROP, toys.CROP, 1)
gradients = partial(train.gradients, model.apply, 0.1)

for n in 7, 19:
    batch = toys.random_batch(n)
    found[f"training {n}"] = devices.spread(gradients)(model.variables, key, batch)
    found[f"scores {n}"] = evaluate.predictor(frozen)(batch.images)

for name in "df_uap", "gd_uap", "gd_uap_range", "smooth_uap", "deepfool_uap":
    attack = attacks.named(name, Threat())
    state, info = compile_step(attack.step)(attack.init(key, shape), frozen, batch)
    found[name] = state.delta if info.gradient is None else info

recipe = Recipe(epochs=1, batch=11, optimizer="sgd", rate=0.01)
found["trained"] = train.train(model, toys.chips(10), recipe).variables
for defence in "shared", "universal":
    hardened = train.train(model, toys.chips(4), recipe, hardening=Hardening(defence))
    found[defence] = hardened.variables

attack, batch = attacks.df_uap(Threat(), optax.sgd(0.1)), toys.random_batch(64)
if jax.process_count() == 1:
    step = jax.pmap(partial(attack.step, axis_name="i"), "i", in_axes=(None, None, 0))
    parts = batch.chunked(len(batch) // jax.device_count())
    found["pmap"] = np.asarray(step(attack.init(key, shape), frozen, parts)[0].delta)[-1]


def flops_on_one_device(function, *arguments):
    compiled = jax.jit(devices.shard(function, devices.mesh())).lower(*devices.replicate(arguments))
    return compiled.compile().cost_analysis()["flops"]


# XLA counts a loop's body once, so the whole batch must be one micro-batch.
whole = type(frozen)(frozen.variables, frozen.apply, micro_batch=64)
work = [
    flops_on_one_device(gradients, model.variables, key, batch),
    flops_on_one_device(attack.step, attack.init(key, shape), whole, batch),
    flops_on_one_device(
        partial(evaluate.loop.over_rows, evaluate.classify.logits_of), whole, batch
    ),
]
leaves = jax.tree.leaves_with_path(jax.device_get(found))
np.savez(sys.argv[1], work=work, **{jax.tree_util.keystr(path): leaf for path, leaf in leaves})
