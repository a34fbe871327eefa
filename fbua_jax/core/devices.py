"""Compiler options, and how work is shared between devices and hosts."""

import ipaddress
import os
import re
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache, lru_cache, partial
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy._core._multiarray_umath import __cpu_features__

from fbua_jax.core.memory import keep_freed_memory
from fbua_jax.core.types import Batch, Info, Models, State, Step
from fbua_jax.errors import InputError, require, require_pixels
from fbua_jax.settings import Precision, check_precision

AXIS = "devices"
_MAX_CPU_DEVICES = 8  # a batch of 32 leaves each of them four images
_GROUP: ContextVar[tuple[jax.Device, ...]] = ContextVar("devices", default=())

# An IPv4 or IPv6 address, or one of the usual names of loopback.
_LITERAL_HOST = re.compile(r"[\d.]+|\[.+\]|localhost.*|.+\.localhost\.?|ip6-.+", re.IGNORECASE)

_CPU_OPTIONS = {
    # Leaves out the library's convolution, which is slower than XLA's own.
    "xla_cpu_experimental_ynn_fusion_type": (
        "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE"
    ),
    "xla_cpu_prefer_vector_width": 512,
    # Keeps `lax.optimization_barrier` until after fusion, which is what `ops` uses it against.
    "xla_disable_hlo_passes": "cse_barrier_expander",
}


def on_cpu() -> bool:
    """Whether JAX runs on a CPU, which decides between the tuned layers and the plain ones."""
    return jax.default_backend() == "cpu"


def true_float32() -> AbstractContextManager:
    """A context for tracing reported figures. By default a GPU rounds products to 10 bits."""
    return jax.default_matmul_precision(None if on_cpu() else "highest")


def arithmetic(precision: Precision) -> AbstractContextManager:
    """A context for tracing a network. Under bfloat16, a GPU may round other layers' products."""
    return true_float32() if precision == "float32" else nullcontext()


def chosen_precision(asked: Precision | None) -> Precision:
    """That of training and of attacks' searches: as asked, or else the faster on this device."""
    if asked:
        return check_precision(asked)
    return "float32" if on_cpu() and not __cpu_features__.get("AVX512BF16") else "bfloat16"


def tuned_jit[T](function: Callable[..., T], **options: Any) -> Callable[..., T]:
    """`jax.jit` with this backend's compiler options. Only an outermost jit may carry them."""
    return jax.jit(function, compiler_options=_CPU_OPTIONS if on_cpu() else None, **options)


def split_cores() -> bool:
    """Make each CPU core a device, unless a number was asked for. Call it before using JAX.

    XLA shares small operations between threads poorly, so whole images per core run up to twice
    as fast. Also has the allocator keep freed memory. Returns whether the devices are such cores.
    """
    keep_freed_memory()
    flags = os.environ.get("XLA_FLAGS", "")
    if jax.config.values["jax_num_cpu_devices"] > 0 or "host_platform_device_count" in flags:
        return False
    jax.config.update("jax_num_cpu_devices", min(os.process_cpu_count() or 1, _MAX_CPU_DEVICES))
    return on_cpu()


def mesh() -> Mesh:
    """All devices of all hosts. Inside `using` or `jax.default_device`, only those named."""
    chosen, group = jax.default_device.value, _GROUP.get()
    if isinstance(chosen, jax.Device) and chosen not in group[:1]:
        group = (chosen,)
    return Mesh(np.array(group or jax.devices()), (AXIS,))


@contextmanager
def using(devices: Sequence[jax.Device]) -> Iterator[None]:
    """Have this thread's loops share their work among these devices alone."""
    with _GROUP.set(tuple(devices)), jax.default_device(devices[0]):
        yield


def replicate[T](tree: T) -> T:
    """Copy to every device the arrays that are not there yet."""
    return _placed(tree, P())


def _divided(batch: Batch, axis: int) -> Batch:
    """Send each device its own rows. A batch that needs padding first goes whole to all."""
    is_even = batch.images.shape[axis] % mesh().size == 0
    return _placed(batch, _rows(axis) if is_even else P())


def _rows(axis: int) -> P:
    return P(*[None] * axis, AXIS)


def _placed[T](tree: T, spec: P) -> T:
    sharding = NamedSharding(mesh(), spec)

    def place(x: Any) -> jax.Array:
        if getattr(x, "sharding", None) == sharding:
            return x
        if sharding.is_fully_addressable:
            return jax.device_put(x, sharding)
        # Every host holds the same values, so none need cross the network.
        if isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
            bits = place(jax.random.key_data(x))
            return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(x))
        return jax.make_array_from_callback(np.shape(x), sharding, lambda at: np.asarray(x)[at])

    return jax.tree.map(place, tree)


def total[T](tree: T, axis_name: str | None) -> T:
    """Sum over the devices along `axis_name`, if there is one."""
    return tree if axis_name is None else lax.psum(tree, axis_name)


def positions(rows: int, axis_name: str | None) -> jax.Array:
    """Where this device's rows stand in the whole batch."""
    return lax.iota(np.int32, rows) + (0 if axis_name is None else rows * lax.axis_index(axis_name))


def shard[T](function: Callable[..., T], devices: Mesh, axis: int = 0) -> Callable[..., T]:
    """Share the last argument, a `Batch`, along `axis`; the function gets an `axis_name`.

    As under `pmap`, gradients are each device's own until summed with `total`. The result must be
    the same on every device.
    """

    def sharded(*arguments: Any) -> T:
        if devices.size == 1:
            return function(*arguments, axis_name=None)
        *shared, batch = arguments
        return jax.shard_map(
            partial(function, axis_name=AXIS),
            mesh=devices,
            in_specs=(*[P()] * len(shared), _rows(axis)),
            out_specs=P(),
            check_vma=False,
        )(*shared, batch.padded(devices.size, axis))

    return sharded


@lru_cache(maxsize=12)
def _programs(function: Callable, axis: int, donate: bool) -> Callable[[Mesh], Callable]:
    donated = (0,) * donate
    return cache(lambda devices: tuned_jit(shard(function, devices, axis), donate_argnums=donated))


def spread[T](function: Callable[..., T], axis: int = 0, donate: bool = False) -> Callable[..., T]:
    """Compile `function(..., batch, axis_name)` so that each device takes its share of rows.

    With `donate`, the result overwrites the first argument.
    """

    def run(*arguments: Any) -> T:
        *shared, batch = arguments
        return _programs(function, axis, donate)(mesh())(*replicate(shared), _divided(batch, axis))

    return run


def compile_step(step: Step) -> Callable[[State, Models, Batch], tuple[State, Info]]:
    """An attack's step as the library runs it: tuned, and over all devices."""

    def checked(state: State, model: Models, batch: Batch) -> tuple[State, Info]:
        require_pixels(np.asarray(batch.images))
        return spread(step)(state, model, batch)

    return checked


def join_hosts(coordinator: str, processes: int, process: int) -> None:
    """Connect to the other hosts of one run. Nothing is detected, so no other host is asked."""
    jax.distributed.initialize(
        coordinator,
        processes,
        process,
        coordinator_bind_address=bind_address(coordinator),
        cluster_detection_method="deactivate",
    )


def _addresses(host: str) -> list[str]:
    return [str(found[4][0]) for found in socket.getaddrinfo(host, None)]


def bind_address(coordinator: str, resolve: Callable[[str], list[str]] = _addresses) -> str:
    """Choose where the first host listens, so that the others reach it at `coordinator`.

    That is the address itself. But many systems give their own name a loopback address, such as
    127.0.1.1, which hides the one that other hosts use; then it is all interfaces.
    """
    host, _, port = coordinator.rpartition(":")
    require(host and port.isdecimal(), f"--coordinator must be HOST:PORT; got '{coordinator}'.")
    if _LITERAL_HOST.fullmatch(host):
        return coordinator
    try:
        addresses = resolve(host)
    except OSError as error:
        raise InputError(f"--coordinator names {host}, which is unknown here: {error}.") from error
    hidden = any(ipaddress.ip_address(address).is_loopback for address in addresses)
    return f"[::]:{port}" if hidden else coordinator


def is_leader() -> bool:
    """Whether this is the first of the hosts, which alone writes files."""
    return jax.process_index() == 0


def leaders_answer(answer: bool) -> bool:
    """Wait for every host, and return what the first one passed."""
    if jax.process_count() == 1:
        return answer
    return bool(multihost_utils.process_allgather(np.array(answer))[0])
