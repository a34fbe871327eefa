"""Detection data with YOLO, Pascal VOC, COCO, LabelMe or DOTA labels."""

from fbua_jax.data.detection.reader import holds_scenes, read_scenes
from fbua_jax.data.detection.recognition import holds_boxes

__all__ = ["holds_boxes", "holds_scenes", "read_scenes"]
