"""Compile for an H100 that is not there. It needs JAX's CUDA plug-in, but no GPU or driver."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
from jax.experimental import topologies
from jax.sharding import SingleDeviceSharding

# XLA's description of a GPU, with the figures of an H100 SXM.
_TARGET = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version { major: 13 }
dnn_version_info { major: 9 minor: 7 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 84929347584  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}
"""


@cache
def _device() -> SingleDeviceSharding:
    found = topologies.get_topology_desc("h100", "cuda", target_config=_TARGET, topology="1x1x8")
    return SingleDeviceSharding(found.devices[0])


def gigabytes(step: Callable[..., Any], *arguments: Any) -> float:
    """The memory that `step(*arguments, axis_name)` takes on one device, its arguments included."""
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=_device()),
        jax.eval_shape(lambda *given: given, *arguments),
    )
    used = jax.jit(partial(step, axis_name=None)).lower(*shapes).compile().memory_analysis()
    return (used.argument_size_in_bytes + used.output_size_in_bytes + used.temp_size_in_bytes) / 1e9
