"""A detector whose answers are known: each bright cell of 8 px is a ship."""

import numpy as np
import onnx
from onnx import numpy_helper
from scipy.special import expit

from fbua_jax.data import Scene, Scenes

SIDE, CELL = 64, 8
SEA, SHIP, BORDER, SLOPE = 135, 165, 150 / 255, 100.0  # a cell scores 0.5 at the border
_STARTS = np.stack(np.meshgrid(*[np.arange(0, SIDE, CELL)] * 2), -1).reshape(-1, 2)
CORNERS = np.float32(np.c_[_STARTS, _STARTS + CELL])
CENTRED = np.float32(np.c_[_STARTS + CELL / 2, np.full_like(_STARTS, CELL)])


def scenes(count, seed=0, shapes=((96, 128), (128, 64), (48, 64))):
    """Every ship fills one cell once its scene is letterboxed. Every fourth scene has none."""
    rng, items = np.random.default_rng(seed), []
    for number in range(count):
        shape = shapes[number % len(shapes)]
        image, side = np.full(shape, SEA, np.uint8), CELL * max(shape) // SIDE
        cells = rng.permutation(list(np.ndindex(shape[0] // side, shape[1] // side))) * side
        boxes = [[x, y, x + side, y + side, 0] for y, x in cells[: number % 4]]
        for left, top, right, bottom, _ in boxes:
            image[top:bottom, left:right] = SHIP
        items.append(Scene(f"{seed}-{number}", image / np.float32(255), boxes))
    return Scenes(tuple(items), ("ship",))


def function(images):
    """The same, for scenes whose cells are 8 px."""
    answers = []
    for image in images[..., 0]:
        means = image.reshape(len(image) // CELL, CELL, -1, CELL).mean((1, 3))
        y, x = CELL * np.indices(means.shape).reshape(2, -1)
        answers.append(np.c_[x, y, x + CELL, y + CELL, expit(SLOPE * (means.ravel() - BORDER))])
    return answers


_ENDINGS = {
    "v8": "output = Concat<axis=1>(centred, scores)",
    "v5": """joined = Concat<axis=1>(centred, scores, ones)
        output = Transpose<perm=[0,2,1]>(joined)""",
    "nms": """joined = Concat<axis=1>(corners, scores)
        rows = Transpose<perm=[0,2,1]>(joined)
        boxes, best = Split<axis=2>(rows, parts)
        by_class = Transpose<perm=[0,2,1]>(best)
        kept = NonMaxSuppression(boxes, by_class, most, half)
        index = Gather<axis=1>(kept, two)
        chosen = Gather<axis=1>(rows, index)
        output = Pad(chosen, pads)""",
    "logits": "output = Concat<axis=1>(centred, flat)",
    "map": "output = Identity(logits)",
}


def write_onnx(file, kind, **metadata):
    model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["": 18]>
        toy (float[1,3,{SIDE},{SIDE}] images) => (float[] output) {{
        logits = Conv<strides=[{CELL},{CELL}]>(images, kernel, bias)
        flat = Reshape(logits, row)
        scores = Sigmoid(flat)
        {_ENDINGS[kind]} }}""")
    constants = {
        "kernel": np.full((1, 3, CELL, CELL), SLOPE / 3 / CELL**2, np.float32),
        "bias": np.float32([-SLOPE * BORDER]),
        "row": np.array([1, 1, -1]),
        "centred": CENTRED.T[None],
        "corners": CORNERS.T[None],
        "ones": np.ones((1, 1, len(CORNERS)), np.float32),
        "parts": np.array([4, 1]),
        "most": np.array([20]),
        "half": np.float32([0.5]),
        "two": np.array(2),
        "pads": np.array([0, 0, 0, 0, 0, 1]),
    }
    model.graph.initializer.extend(numpy_helper.from_array(x, k) for k, x in constants.items())
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, file)
    return file


def module():
    """As Ultralytics': it states its size, stride and names, and takes other sizes too."""
    import torch

    class Cells(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.stride, self.names, self.args = torch.tensor([16.0]), {0: "boat"}, {"imgsz": SIDE}
            self.conv = torch.nn.Conv2d(3, 1, CELL, CELL)
            self.conv.weight.data.fill_(SLOPE / 3 / CELL**2)
            self.conv.bias.data.fill_(-SLOPE * BORDER)

        def forward(self, images):
            scores = self.conv(images).sigmoid()
            y, x = CELL * torch.tensor(np.indices(scores.shape[2:])) + CELL / 2
            boxes = torch.stack([x, y, 0 * x + CELL, 0 * x + CELL]).expand(len(images), -1, -1, -1)
            return torch.cat([boxes, scores], 1).flatten(2), None

    return Cells()
