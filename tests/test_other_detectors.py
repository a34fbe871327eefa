"""Other people's detectors: how they are fed and read, their gradients, and large scenes."""

import detector_toys as toy
import jax
import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy import ndimage
from scipy.special import expit

from fbua_jax.attacks import detection
from fbua_jax.core.threat import Threat
from fbua_jax.data import Dataset, Scene, Scenes, large, read_scenes
from fbua_jax.data.dataset import Layout
from fbua_jax.data.detection import reader
from fbua_jax.data.detection.writing import encode_scenes
from fbua_jax.errors import InputError
from fbua_jax.evaluate import detect
from fbua_jax.jobs.opening import open_detectors
from fbua_jax.jobs.options import AnyOptions
from fbua_jax.models.external.detectors.letterbox import Letterbox

SCENES = toy.scenes(6)


def opened(source, scenes=SCENES, **options):
    data = Dataset("toy", scenes.classes, {"test": scenes})
    return open_detectors(source, data, AnyOptions(**options))[0]


def confident(model, scenes):
    found = detect.found_in(scenes, model.finder(100))
    return [sorted(np.round(rows[rows[:, 5] > 0.4, :5], 3).tolist()) for rows in found]


@pytest.mark.parametrize("kind", ["v8", "v5", "nms", "module"])
def test_each_form_finds_the_ships_and_loses_them_to_the_best_attack(tmp_path, kind):
    if kind == "module":
        pytest.importorskip("torch")
    model = opened(toy.module() if kind == "module" else toy.write_onnx(tmp_path / "a.onnx", kind))
    scenes, threat = model.data.test.load(), Threat(17 / 255)
    assert confident(model, scenes) == [sorted(scene.boxes.tolist()) for scene in SCENES.items]
    attack = detect.attacking(detection.hide(2), model.model, threat)
    hidden = detect.changed(scenes, attack, threat=threat)
    # The best attack darkens each ship by the whole budget, which hides it.
    for before, after in zip(scenes.items, hidden.items, strict=True):
        ships = after.image[before.image > toy.BORDER]
        np.testing.assert_allclose(ships, (toy.SHIP - 17) / 255, atol=1e-6)
    for scene, found in zip(scenes.items, confident(model, hidden), strict=True):
        assert not any(ship in found for ship in scene.boxes.tolist())


@pytest.mark.parametrize(
    ("kind", "metadata", "message"),
    [
        ("map", {}, r"shape \[1, 1, 8, 8\].*cannot read"),
        ("logits", {}, r"shape \[1, 5, 64\].*cannot read"),
        ("v8", {"names": "{0: 'ship', 1: 'rig'}"}, r"shape \[1, 5, 64\].*of 2 classes"),
        ("v8", {"task": "obb"}, "task 'obb'"),
    ],
)
def test_an_output_that_cannot_be_read_is_refused(tmp_path, kind, metadata, message):
    with pytest.raises(InputError, match=message):
        opened(toy.write_onnx(tmp_path / "a.onnx", kind, **metadata))


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (np.zeros((1, 10)), r"shape \[1, 10\]"),
        ([np.ones((2, 4))], r"shape \[2, 4\]"),
        ([{"boxes": np.ones((2, 4))}], r"shape \[2, 4\] as 'boxes'"),
        ([[[0, 0, 9, 9, 75]]], r"scores outside \[0, 1\]"),
        ([[[30, 30, 9, 9, 0.5]]], "not left, top, right and bottom"),
        (None, "NoneType"),
    ],
)
def test_a_function_that_gives_no_boxes_is_refused(answer, message):
    with pytest.raises(InputError, match=message):
        opened(lambda images: answer)


def test_classes_are_matched_by_name_or_must_be_given_in_order():
    scenes = Scenes((Scene("a", np.zeros((9, 9)), [[0, 0, 5, 5, 1]]),), ("rig", "ship"))

    def function(images):
        return [{"boxes": [[0, 0, 5, 5]], "scores": [0.9], "labels": [0]}]

    with pytest.raises(InputError, match="--classes"):
        opened(function, scenes)
    model = opened(function, scenes, classes=("ship", "rig"))
    scenes = model.data.test.load()
    assert confident(model, scenes) == [scenes.boxes.tolist()] == [[[0, 0, 5, 5, 0]]]


def test_a_torchvision_detector_gives_its_own_boxes_and_a_gradient_that_lowers_them():
    torch, torchvision = pytest.importorskip("torch"), pytest.importorskip("torchvision")
    torch.manual_seed(0)
    kinds = torchvision.models.detection
    backbone = torch.nn.Conv2d(3, 32, 8, 8)
    backbone.out_channels = 32
    anchors = kinds.anchor_utils.AnchorGenerator(((8,),), ((1,),))
    module = kinds.FasterRCNN(backbone, 2, 48, 64, rpn_anchor_generator=anchors)
    scenes = SCENES.take([1, 2])
    model = opened(module, scenes)
    assert module.training and module.roi_heads.nms_thresh == 0.5
    scenes = model.data.test.load()
    for scene, rows in zip(scenes.items, detect.found_in(scenes, model.finder(100)), strict=True):
        (theirs,) = module.eval()([torch.tensor(scene.image).expand(3, -1, -1)])
        np.testing.assert_allclose(rows[:, :4], theirs["boxes"].detach(), atol=1e-4)
        np.testing.assert_allclose(rows[:, 5], theirs["scores"].detach(), atol=1e-6)
    attack = detect.attacking(detection.false_alarms(1), model.model, Threat(4 / 255))
    before, after = (
        np.concatenate(detect.found_in(each, model.finder(100)))[:, 5].mean()
        for each in (scenes, detect.changed(scenes, attack))
    )
    assert after > before


@pytest.mark.parametrize("ours", [False, True])
def test_the_letterbox_is_the_same_in_jax_and_is_bilinear(ours):
    rng, letterbox = np.random.default_rng(0), Letterbox((64, 64), ours=ours)
    shapes = (37, 101), (90, 45), (20, 31), (64, 64), (5, 128)
    pictures = [rng.random(shape, np.float32) for shape in shapes]
    items = tuple(Scene(str(n), x, []) for n, x in enumerate(pictures))
    scenes = Scenes(items, ("ship",), (96, 128))
    batch = detect.letterbox(scenes, range(len(scenes)), (96, 128))
    in_jax = jax.jit(letterbox.of_canvases)(batch.images)[..., 0]
    np.testing.assert_allclose(in_jax, list(map(letterbox, pictures)), atol=1e-4)
    for picture in () if ours else pictures:
        height, width = (round(side * 64 / max(picture.shape)) for side in picture.shape)
        top, left = round((64 - height) / 2 - 0.1), round((64 - width) / 2 - 0.1)
        expected = np.full((64, 64), 114 / 255)
        zoom = np.divide((height, width), picture.shape)
        resized = ndimage.zoom(picture, zoom, order=1, mode="nearest", grid_mode=True)
        expected[top : top + height, left : left + width] = resized
        np.testing.assert_allclose(letterbox(picture), expected, atol=1e-4)


def blobs(images):
    """Each patch of bright pixels, even if the edge cuts it."""
    found = ndimage.find_objects(ndimage.label(images[0, ..., 0] > 0.5)[0])
    return [[[x.start, y.start, x.stop, y.stop, 0.9] for y, x in found]]


@pytest.mark.parametrize("seed", range(3))
def test_tiles_find_each_ship_once_and_whole(seed):
    rng, image, boxes = np.random.default_rng(seed), np.zeros((500, 1100), np.uint8), []
    # Ships of every size, up to longer than three tiles, wherever there is room.
    for width, height in [(420, 20), (15, 300), (150, 140), *rng.integers(3, 60, (300, 2))]:
        left, top = rng.integers((1101 - width, 501 - height))
        if not image[max(top - 1, 0) : top + height + 1, max(left - 1, 0) : left + width + 1].any():
            image[top : top + height, left : left + width] = 255
            boxes.append([left, top, left + width, top + height, 0])
    sizes = []

    def function(images):
        sizes.append(images.shape[1:3])
        return blobs(images)

    model = opened(function, Scenes((Scene("a", image, boxes),), ("ship",)), tile=128)
    sizes.clear()
    assert confident(model, model.data.test.load()) == [sorted(boxes)] and len(boxes) > 50
    assert set(sizes) == {(128, 128)}


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("tile", [None, 64])
def test_changed_grey_levels_are_whole_and_use_the_budget(norm, tile):
    image = np.random.default_rng(0).integers(60, 200, (100, 150), np.uint8)
    scenes, threat = Scenes((Scene("a", image, [], tile=tile),), ("ship",)), Threat(7.6 / 255, norm)
    (after,) = detect.changed(scenes, lambda batch: batch.images + 0.1, threat=threat).items
    used = threat.measure(after.image - np.float32(image))
    assert after.image.dtype == np.uint8 and (used == 7 if norm == "linf" else 7.59 < used <= 7.6)


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif"])
def test_a_large_scene_is_read_in_strips_as_a_small_one_is_whole(tmp_path, monkeypatch, suffix):
    values = np.random.default_rng(0).integers(0, 256, (50, 70, 3), np.uint8)
    file = tmp_path / f"a.{suffix}"
    if suffix == "tif":
        tifffile.imwrite(file, values[..., 0] * np.float32(2))
    else:
        Image.fromarray(values).save(file)
    (tmp_path / "a.txt").write_text("0 0.5 0.5 0.2 0.2")
    (whole,) = read_scenes(tmp_path, scale=400).split("all").items
    monkeypatch.setattr(reader, "MAX_PIXELS", 100)
    monkeypatch.setattr(large, "_STRIP_PIXELS", 500)
    (scene,) = read_scenes(tmp_path, scale=400).split("all").items
    assert scene.image.dtype == (np.uint16 if suffix == "tif" else np.uint8)
    np.testing.assert_allclose(scene.pixels, whole.image, atol=1e-5)
    monkeypatch.setattr(large, "MAX_SCENE_PIXELS", 1000)
    with pytest.raises(InputError, match=rf"a.{suffix} has over 1,000 pixels"):
        read_scenes(tmp_path, scale=400)


@pytest.mark.parametrize("kind", ["YOLO", "COCO", "Pascal VOC", "LabelMe", "DOTA"])
def test_written_scenes_read_back_in_their_format(tmp_path, kind):
    rng = np.random.default_rng(0)
    boxes = [[1.5, 2, 20, 11.25, 0], [5, 5, 9, 30, 1]]
    images = rng.integers(0, 256, (40, 30), np.uint8), rng.random((33, 50), np.float32)
    items = tuple(Scene(f"{n}/é.jpg", image, boxes[n:]) for n, image in enumerate(images))
    scenes, numbers = Scenes(items, ("rig", "ship")), (("ship", 0), ("unseen", 1), ("rig", 2))
    layout = Layout(kind, numbers * (kind in ("YOLO", "COCO")), kind == "YOLO")
    for path, content in encode_scenes({"test": scenes}, layout):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_bytes(content)
    dataset = read_scenes(tmp_path)
    assert (dataset.layout, dataset.classes) == (layout, scenes.classes)
    for before, after in zip(items, dataset.split("test").items, strict=True):
        np.testing.assert_array_equal(after.image, before.pixels)
        np.testing.assert_allclose(after.boxes, before.boxes, atol=1e-5)


def test_a_black_box_gives_the_functions_scores():
    model = opened(toy.function, SCENES.take([2]))
    batch = detect.letterbox(model.data.test.load(), [0], (96, 128))
    output = jax.jit(lambda images: model.detector.black_box(images))(batch.images)
    expected = np.sort(toy.function(SCENES.items[2].image[None, ..., None])[0][:, 4])[::-1]
    np.testing.assert_allclose(expit(output.logits[0, :48, 0]), expected, atol=1e-5)
