"""Detection folders in the YOLO, Pascal VOC and COCO layouts."""

from fbua_jax.data.detection.layout import holds_boxes
from fbua_jax.data.detection.reader import read_scenes

__all__ = ["holds_boxes", "read_scenes"]
