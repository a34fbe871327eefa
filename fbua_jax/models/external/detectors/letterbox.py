"""How a detector's maker brings a picture to its network's size: rescaled whole, and padded."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from fbua_jax.core.canvas import extents
from fbua_jax.core.types import Images
from fbua_jax.settings import as_size, show_size

GREY = 114 / 255
USUAL_SIZE = 640


@dataclass(frozen=True)
class Letterbox:
    """By default as YOLO's makers do: resized with no smoothing, and centred on grey."""

    sides: tuple[int, int]
    stride: int = 0  # pad only up to a multiple of this, as is done for a module
    ours: bool = False  # resize as Pillow does, and put it at the top left of black

    @property
    def fill(self) -> float:
        return 0 if self.ours else GREY

    @property
    def phrase(self) -> str:
        padding = f"a multiple of {self.stride} px" if self.stride else "that size"
        place = "padded with black" if self.ours else "centred on grey"
        size = show_size(as_size(self.sides, "--size"))
        return f"each scene resized to fit {size} px, and {place} up to {padding}"

    def placement(self, extent: Any) -> tuple[Any, Any, Any]:
        """For a picture's height and width: those once resized, its corner, and the whole input's.

        The arithmetic is in integers, so that NumPy and JAX round alike.
        """
        xp = extent.__array_namespace__()
        sides = xp.asarray(self.sides)
        limiting = xp.argmin(sides * extent[::-1])
        twice, rest = divmod(2 * extent * sides[limiting], extent[limiting])
        to_even = (rest == 0) & (twice % 4 == 1)
        resized = xp.maximum((twice + 1) // 2 - to_even, 1)
        spare = (sides - resized) % self.stride if self.stride else sides - resized
        return resized, 0 * spare if self.ours else spare // 2, resized + spare

    def __call__(self, picture: np.ndarray) -> np.ndarray:
        """The network's input [h, w] for a picture."""
        resized, corner, whole = self.placement(np.array(picture.shape))
        image, size = Image.fromarray(picture), tuple(resized[::-1])
        if self.ours:
            image = image.resize(size, Image.Resampling.BILINEAR)
        elif size != image.size:
            whole_image = Image.Transform.EXTENT, (0, 0, *image.size)
            image = image.transform(size, *whole_image, Image.Resampling.BILINEAR)
        margins = np.c_[corner, whole - resized - corner]
        return np.pad(np.asarray(image), margins, constant_values=self.fill)

    def of_canvases(self, images: Images) -> Images:
        """The same in JAX, for pictures on their canvases. It takes no `stride`."""

        def rows_and_columns(extent: Any) -> list[Any]:
            resized, corner, _ = self.placement(extent)
            return [
                self._weights(images.shape[1 + i], self.sides[i], extent[i], resized[i], corner[i])
                for i in (0, 1)
            ]

        rows, columns = jax.vmap(rows_and_columns)(extents(images))
        return (rows @ (images[..., 0] - self.fill) @ columns.mT + self.fill)[..., None]

    def undoing(self, extent: Any) -> tuple[Any, Any]:
        """What to subtract from corners on the input, and then multiply them by."""
        xp = extent.__array_namespace__()
        resized, corner, _ = self.placement(extent)
        return xp.tile(corner[::-1], 2), xp.tile((extent / resized)[::-1], 2)

    def _weights(self, canvas: int, side: int, length: Any, resized: Any, corner: Any) -> Any:
        """[side, canvas]: the share of each pixel in each of the input's, along one axis."""
        target, source = jnp.arange(side)[:, None] - corner, jnp.arange(canvas)[None]
        reach = jnp.maximum(length / resized, 1) if self.ours else 1
        shares = 1 - jnp.abs((target + 0.5) * length / resized - 0.5 - source) / reach
        shares = jnp.maximum(shares, 0) * (source < length) * ((target >= 0) & (target < resized))
        return shares / jnp.maximum(shares.sum(1, keepdims=True), 1e-9)
