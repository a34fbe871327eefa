"""The ship study: YOLOv3 under NOE and its rivals, and training against them."""
