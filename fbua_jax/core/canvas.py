"""Pictures of many sizes share one canvas, each at its top left, so that one program serves all."""

from typing import Any

# What fills the rest. It is black to a network, but no file holds it, so a detector that does its
# own resizing can tell where the picture ends.
OUTSIDE = 2.0**-60


def extents(images: Any) -> Any:
    """[n, 2]: the height and width of the picture on each canvas, for NumPy and JAX alike."""
    xp = images.__array_namespace__()
    edges = images[:, :, 0, 0], images[:, 0, :, 0]
    return xp.maximum(xp.stack([(edge != OUTSIDE).sum(1) for edge in edges], 1), 1)
