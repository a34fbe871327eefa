"""Detection folders as people save them."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from fbua_jax import InputError
from fbua_jax.data import read_scenes

BOXES = [[10, 20, 30, 35, 0], [50, 5, 90, 25, 0]]  # on an image of 100 × 50
YOLO = "0 0.2 0.55 0.2 0.3\n0 0.7 0.3 0.4 0.4\n"


def voc(boxes=BOXES, size=(100, 50), names=("ship", "ship")):
    keys = "xmin", "ymin", "xmax", "ymax"
    objects = "".join(
        f"<object><name>{name}</name><difficult>0</difficult><bndbox>"
        + "".join(f"<{key}>{value}</{key}>" for key, value in zip(keys, box, strict=True))
        + "</bndbox></object>"
        for box, name in zip(boxes, names, strict=True)
    )
    declared = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation><filename>a.png</filename>{declared}{objects}</annotation>"


def coco(*names, image_id=lambda number: number, **changes):
    return json.dumps(
        {
            "images": [{"id": image_id(n), "file_name": name} for n, name in enumerate(names)],
            "categories": [{"id": 0, "name": "ship"}, {"id": 7, "name": "unused"}],
            "annotations": [
                {"id": i, "image_id": image_id(0), "category_id": 0, "bbox": [x, y, r - x, b - y]}
                | changes
                for i, (x, y, r, b, _) in enumerate(BOXES)
            ],
        }
    )


@pytest.fixture
def tree(tmp_path):
    """Write files; an image is given as None, and each differs from the others."""

    def write(files):
        for number, (name, content) in enumerate(files.items()):
            (file := tmp_path / "é data" / name).parent.mkdir(parents=True, exist_ok=True)
            if content is None:
                Image.new("L", (100, 50), number).save(file)
            else:
                file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / "é data"

    return write


@pytest.mark.parametrize(
    "labels",
    [
        {"labels/a.txt": YOLO},
        {"labels/a.txt": "\ufeff" + YOLO.replace(" ", "\t").replace("\n", " \r\n\r\n")},
        {"labels/a.txt": YOLO.replace("0 0", "0.0 0").strip(), "classes.txt": "\ufeffship\r\n\r\n"},
        {"labels/a.txt": "3 .1 .4 .3 .4 .3 .7 .1 .7\n3 .7 .3 .4 .4", "d.yaml": "names: {3: ship}"},
        {"images/a.txt": YOLO},
        {"Annotations/a.xml": voc()},
        {"Annotations/a.xml": voc([np.float32(box) for box in BOXES], size=(0, 0))},
        {"Annotations/a.xml": voc().replace("difficult>0", "Difficult>1").replace("/dif", "/Dif")},
        {"Annotations/a.XML": voc(names=("ship", " Ship\n")).replace("a.png", "other.jpg")},
        {"Annotations/a.xml": voc().encode("utf-16")},
        {"annotations/all.json": coco("a.png")},
        {"all.json": "\ufeff" + coco("C:\\data\\a.png", image_id=lambda n: f"00{n}")},
    ],
)
def test_every_spelling_gives_the_same_boxes(tree, labels):
    dataset = read_scenes(tree({"images/a.png": None, "images/Thumbs.db": "x", **labels}))
    assert dataset.classes == ("ship",)
    np.testing.assert_allclose(dataset.split("all").boxes, BOXES, atol=1e-4)


@pytest.mark.parametrize(
    ("images", "labels"),
    [
        ("images/train/a images/val/a", {"labels/train/a.txt": YOLO, "labels/val/a.txt": ""}),
        (
            "train/images/a valid/images/a",
            {"train/labels/a.txt": YOLO, "valid/labels/a.txt": "", "README.txt": "Exported"},
        ),
        (
            "JPEGImages/a JPEGImages/b",
            {"Annotations/a.xml": voc(), "Annotations/b.xml": voc([])}
            | {"ImageSets/Main/trainval.txt": "a\r\n", "ImageSets/Main/test.txt": "b"},
        ),
        (
            "JPEGImages/a JPEGImages/b JPEGImages_train/a JPEGImages_test/b "
            "JPEGImages_test_inshore/b",
            {"Annotations/a.xml": voc(), "Annotations_train/a.xml": voc()}
            | {f"Annotations{part}/b.xml": voc([]) for part in ("", "_test", "_test_inshore")},
        ),
        (
            "train2017/a val2017/b",
            {"annotations/instances_train2017.json": coco("a.png")}
            | {"annotations/instances_val2017.json": coco("b.png", bbox=[1, 1, 0, 0])},
        ),
        (
            "train/a test/a",
            {"train/_annotations.coco.json": coco("a.png")}
            | {"test/_annotations.coco.json": coco("a.png", bbox=[1, 1, 0, 0])},
        ),
        (
            "JPEGImages/a JPEGImages/b SegmentationClass/a JPEGImages_BBox_GT/b",
            {"Annotations/a.xml": voc(), "Annotations/b.xml": voc([]), "labelTxt/a.txt": "x"}
            | {"2007_train.txt": "C:\\my data\\a.png 1,1,9,9,0", "ship_test.txt": "b  1"},
        ),
        (
            "images/trainval/a images/val/b",
            {"labels/trainval/a.txt": YOLO, "labels/test/b.txt": ""}
            | {"hyp.yaml": "", "log.json": "{}\n{}"},
        ),
        (
            "images/a images/b",
            {"ssdd_train.json": coco("a.png"), "ssdd_test.json": coco("b.png", bbox=[1, 1, 0, 0])},
        ),
    ],
)
def test_layouts_give_one_image_to_train_on_and_one_empty_one_to_test(tree, fbua, images, labels):
    folder = tree({f"{name}.png": None for name in images.split()} | labels)
    splits = json.loads(fbua("data", folder, "--json")[1])["splits"]
    assert {name: (own["images"], own["classes"]) for name, own in splits.items()} == {
        "train": (1, {"ship": 2}),
        "test": (1, {}),
    }


def test_missing_labels_edges_and_rescaling(tree):
    files = {f"images/{name}.png": None for name in ("train/a", "train/b", "test/c")}
    dataset = read_scenes(tree(files | {"labels/train/a.txt": "0 0.05 0.5 0.12 0.2"}), size=200)
    assert list(dataset.splits) == ["train"]
    ship, sea = dataset.split("train").items
    assert ship.image.shape == (100, 200) and not len(sea.boxes)
    np.testing.assert_allclose(ship.boxes, [[0, 40, 22, 60, 0]], atol=1e-4)
    np.testing.assert_allclose(ship.in_file_pixels(ship.boxes), [[0, 20, 11, 30, 0]], atol=1e-4)
    for words in "no label file", "crosses the edge", "folders with no labels: images/test":
        assert words in " ".join(dataset.notes)


def test_classes_are_sorted_chosen_and_matched_by_name(tree):
    folder = tree({"a.png": None, "a.xml": voc(names=("Tanker", "cargo_ship"))})
    scenes = read_scenes(folder).split("all")
    assert scenes.classes == ("Tanker", "cargo_ship")
    assert scenes.relabelled(["Cargo ship", "buoy", "tanker"]).boxes[:, 4].tolist() == [2, 0]
    assert read_scenes(folder, classes=["cargo-ship"]).split("all").boxes.tolist() == BOXES[1:]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({"a.txt": YOLO + "0 0.5 0.5 0.1"}, "a.txt, line 3"),
        ({"a.txt": "0 0,5 0,5 0,1 0,1"}, "decimal point"),
        ({"a.txt": "0 nan 0.5 0.1 0.1"}, "line 1"),
        ({"a.txt": "0 20 27 20 15"}, "shares of the image"),
        ({"a.txt": "0 1.5 0.5 0.1 0.1"}, "outside its image"),
        ({"a.txt": "0 0.5 0.5 -0.1 0.1"}, "negative"),
        ({"a.txt": "1 0.5 0.5 0.1 0.1", "classes.txt": "ship"}, "not in the class list"),
        ({"a.txt": YOLO.encode("utf-16")}, "UTF-8"),
        ({"a.txt": YOLO * 600}, "1024 boxes"),
        ({"a.txt": ""}, "no boxes"),
        ({"b.txt": YOLO}, "has labels"),
        ({"a.xml": voc()[:-9]}, "a.xml"),
        ({"a.xml": voc().replace("xmax", "x2")}, "object 1"),
        ({"a.xml": voc(size=(200, 100))}, "another size"),
        ({"x/a.xml": voc(), "y/a.xml": voc(BOXES[:1])}, "different labels"),
        ({"all.json": coco("a.png")[:-9]}, "all.json"),
        ({"all.json": coco("a.png", image_id=str, category_id=3)}, "category 3"),
    ],
)
def test_a_bad_label_is_named(tree, labels, message):
    with pytest.raises(InputError, match=message):
        read_scenes(tree({"a.png": None, **labels}))


def test_two_copies_of_a_release_are_not_merged(tree):
    folder = tree({"voc/JPEGImages/a.png": None, "voc/Annotations/a.xml": voc()})
    shutil.copytree(folder / "voc", folder / "rotated")
    with pytest.raises(InputError, match="subfolder"):
        read_scenes(folder)
