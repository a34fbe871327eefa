"""Folders of SAR chips, read into NumPy arrays. Nothing here imports JAX."""

from fbua_jax.data.chips import Chips, Dataset, hold_out
from fbua_jax.data.export import contact_sheet, write_folders
from fbua_jax.data.reader import read

__all__ = ["Chips", "Dataset", "contact_sheet", "hold_out", "read", "write_folders"]
