"""SAR chips and scenes, read into NumPy arrays. Nothing here imports JAX."""

from fbua_jax.data.chips import Chips, hold_out
from fbua_jax.data.dataset import Dataset
from fbua_jax.data.detection import read_scenes
from fbua_jax.data.encoding import encode_arrays, encode_chips, write_arrays
from fbua_jax.data.export import contact_sheet, scene_sheet, write_folders
from fbua_jax.data.memory import fitted, from_memory
from fbua_jax.data.reader import read
from fbua_jax.data.scenes import Scene, Scenes

__all__ = [
    "Chips",
    "Dataset",
    "Scene",
    "Scenes",
    "contact_sheet",
    "encode_arrays",
    "encode_chips",
    "fitted",
    "from_memory",
    "hold_out",
    "read",
    "read_scenes",
    "scene_sheet",
    "write_arrays",
    "write_folders",
]
