"""Detection data in the YOLO, Pascal VOC and COCO layouts."""

from fbua_jax.data.detection.paths import holds_boxes
from fbua_jax.data.detection.reader import holds_scenes, read_scenes

__all__ = ["holds_boxes", "holds_scenes", "read_scenes"]
