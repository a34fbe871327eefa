"""Folders of SAR chips and scenes, read into NumPy arrays. Nothing here imports JAX."""

from fbua_jax.data.chips import Chips, hold_out
from fbua_jax.data.dataset import Dataset
from fbua_jax.data.detection import read_scenes
from fbua_jax.data.export import contact_sheet, scene_sheet, write_folders
from fbua_jax.data.reader import read
from fbua_jax.data.scenes import Scene, Scenes

__all__ = [
    "Chips",
    "Dataset",
    "Scene",
    "Scenes",
    "contact_sheet",
    "hold_out",
    "read",
    "read_scenes",
    "scene_sheet",
    "write_folders",
]
