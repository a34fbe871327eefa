"""Detection folders as people save them."""

import json
import shutil

import numpy as np
import pytest
import tifffile
from PIL import Image

from fbua_jax import InputError
from fbua_jax.data import read, read_scenes
from fbua_jax.data.detection import holds_scenes, reader

BOXES = [[10, 20, 30, 35, 0], [50, 5, 90, 25, 0]]  # on an image of 100 × 50
YOLO = "0 0.2 0.55 0.2 0.3\n0 0.7 0.3 0.4 0.4\n"
KEYPOINTS = "0 0.2 0.55 0.2 0.3 0.12 0.5 0.28 0.6\n0 0.7 0.3 0.4 0.4 0.55 0.2 0.85 0.4\n"
DOTA = "10 30 15 20 30 25 25 35 ship 0\n50 5 90 5 90 25 50 25 ship\n"


def voc(boxes=BOXES, size=(100, 50), names=("ship", "ship")):
    keys = "xmin", "ymin", "xmax", "ymax"
    objects = "".join(
        f"<object><name>{name}</name><difficult>0</difficult><bndbox>"
        + "".join(f"<{key}>{value}</{key}>" for key, value in zip(keys, box[:4], strict=True))
        + "</bndbox></object>"
        for box, name in zip(boxes, names, strict=False)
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


def rotated(*boxes, keys=("cx", "cy", "w", "h", "angle")):
    objects = "".join(
        "<object><name>ship</name><robndbox>"
        + "".join(f"<{key}>{value}</{key}>" for key, value in zip(keys, box, strict=True))
        + "</robndbox></object>"
        for box in boxes
    )
    return f"<annotation>{objects}</annotation>"


def labelme(*shapes, label="ship"):
    shapes = shapes or [
        ("rectangle", [[30, 35], [10, 20]], None),
        ("polygon", [[50, 5], [60, 25], [70, 9]], 1),
        ("point", [[0, 0]], 1),
        ("circle", [[85, 15], [88, 19]], 1),
    ]
    fields = "shape_type", "points", "group_id"
    listed = [dict(zip(fields, shape, strict=True), label=label) for shape in shapes]
    return json.dumps({"shapes": listed, "imageWidth": 100, "imageHeight": 50})


def labelled(*names):
    """YOLO's files for images such as `inshore/a`."""
    return {f"images/{n}.png": None for n in names} | {f"labels/{n}.txt": YOLO for n in names}


def stems(dataset):
    return {split: "".join(i[-5] for i in scenes.ids) for split, scenes in dataset.splits.items()}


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
        {"labels/a.txt": YOLO.replace("\n", " 0.9 1\n")},
        {"labels/a.txt": YOLO.replace("\n", " 0.31 17\n")},
        {"labels/a.txt": YOLO.replace("\n", " 0.6 0.3 2 0 0 0\n")},
        {"labels/a.txt": KEYPOINTS, "data.yaml": "names: [ship]\nkpt_shape: [2, 2]"},
        {"labels/a.txt": "0 .1 .4 .3 .5 .2 .7\n0 .5 .1 .9 .1 .9 .2 .6 .2 .6 .5 .5 .5"},
        {"labelTxt/a.txt": "imagesource:GF\ngsd:null\n" + DOTA},
        {"images/a.json": labelme()},
        {"Annotations/a.xml": rotated((20, 27.5, 20, 15, 0), (70, 15, 20, 40, np.pi / 2))},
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
    assert {name: (split["images"], split["classes"]) for name, split in splits.items()} == {
        "train": (1, {"ship": 2}),
        "test": (1, {}),
    }


@pytest.mark.parametrize(
    ("description", "expected"),
    [
        ("train: images/sea\nval: images/port", {"train": "ab", "test": "c"}),
        ("train: [images/sea, images/val]\nval: [images/port]", {"train": "abd", "test": "c"}),
        (
            "path: images\ntrain: port\nval: val\ntest: sea",
            {"train": "c", "val": "d", "test": "ab"},
        ),
        ("path: /gone/ds\ntrain: images/val\nval: images/sea\ntest:", {"train": "d", "test": "ab"}),
        ("train: ../images/port\nval: C:\\ds\\images\\sea", {"train": "c", "test": "ab"}),
        ("train: lists/one.txt\nval: [lists/two.txt]", {"train": "ac", "test": "bd"}),
        ("train: images/sea\nval: images/port\ntest: images/port", {"train": "ab", "test": "c"}),
        ("train: images/sea\nval: valid/images", {"train": "ab", "test": "d"}),
        ("train: train/images\ntest: images/port", {"test": "c"}),
        ("train: images/sea\nval: images/sea", {"all": "ab"}),
    ],
)
def test_the_splits_of_a_yaml_file_are_followed(tree, description, expected):
    lists = {
        "lists/one.txt": "./images/sea/a.png\n../images/port/c.png\nimages/sea/gone.png",
        "lists/two.txt": "/gone/ds/images/sea/b.png\r\nd\r\n",
        "data.yaml": f"{description}\nnames: [ship]",
        "runs/args.yaml": "val: true\nsplit: val",
    }
    dataset = read_scenes(tree(labelled("sea/a", "sea/b", "port/c", "val/d") | lists))
    assert {split: "".join(sorted(names)) for split, names in stems(dataset).items()} == expected


def test_a_yaml_file_is_chosen_by_name_and_may_lie_apart_from_its_data(tree):
    files = labelled("train2007/a", "train2012/a", "port/c") | {
        "labels/train2012/a.txt": "",
        "one/a.yaml": "path: ..\ntrain: [images/train2007, images/train2012]\nval: images/port",
        "two/b.yaml": "path: ../images\ntrain: port\nval: train2007",
    }
    folder = tree(files)
    with pytest.raises(InputError, match="different splits"):
        read_scenes(folder)
    for path in folder / "one", folder / "one/a.yaml":
        splits = read_scenes(path).splits.values()
        assert [[len(scene.boxes) for scene in split.items] for split in splits] == [[2, 0], [2]]
        assert holds_scenes(path)
    assert stems(read_scenes(folder / "two/b.yaml")) == {"train": "c", "test": "a"}


@pytest.mark.parametrize(
    ("description", "message"),
    [
        ("train: images\nval: images/port", "c.png in both train and val"),
        ("train: train/images\nval: valid/images", "none is there"),
    ],
)
def test_splits_that_overlap_or_are_all_absent_are_refused(tree, description, message):
    with pytest.raises(InputError, match=message):
        read_scenes(tree(labelled("sea/a", "port/c") | {"data.yaml": description}))


@pytest.mark.parametrize("folder", ["sea", "empty"])
def test_the_user_chooses_where_most_images_lack_a_label_file(tree, fbua, folder):
    files = {f"images/{folder}/{name}.png": None for name in "bc"}
    root = tree(labelled("sea/a") | files | {"data.yaml": "train: [images/sea, images/empty]"})
    with pytest.raises(InputError, match=r"2 of the . images .* --unlabelled empty"):
        read_scenes(root)
    summary = json.loads(fbua("data", root, "--json", "--unlabelled", "empty")[1])
    assert summary["splits"]["train"]["images"] == 3
    assert stems(read_scenes(root, unlabelled="skip")) == {"train": "a"}


def test_turned_rectangles_are_outlines_and_those_with_keypoints_never_are(tree):
    rng = np.random.default_rng(0)
    for _ in range(30):
        centre, angle = rng.uniform(0.2, 0.8, 2), rng.uniform(0, 2 * np.pi)
        along = rng.uniform(0.02, 0.15) * np.array([np.cos(angle), np.sin(angle)])
        across = rng.uniform(0.1, 0.5) * along[::-1] * [-1, 1]
        corners = centre + np.array(
            [along + across, along - across, -along - across, across - along]
        )
        expected = np.r_[corners.min(0), corners.max(0)] * [100, 50, 100, 50]
        pixels = [(centre * 50), *(2 * 50 * np.hypot(*side) for side in (along, across)), angle]
        folder = tree(
            {"yolo/a.png": None, "yolo/a.txt": " ".join(map(str, [0, *corners.ravel()]))}
            | {"voc/a.png": None, "voc/a.xml": rotated(np.hstack(pixels))}
        )
        np.testing.assert_allclose(
            read_scenes(folder / "yolo").split("all").boxes[0, :4], expected, 1e-5
        )
        found = read_scenes(folder / "voc").split("all").boxes[0, :4]
        np.testing.assert_allclose(found, expected * [0.5, 1, 0.5, 1], 1e-5)
        bow_and_stern = [0, *centre, *np.ptp(corners, axis=0), *(centre + along), *(centre - along)]
        with pytest.raises(InputError, match="kpt_shape"):
            read_scenes(tree({"yolo/a.txt": " ".join(map(str, bow_and_stern))}) / "yolo")


def test_a_yaml_file_can_say_that_unclear_lines_are_outlines(tree):
    folder = tree({"a.png": None, "a.txt": KEYPOINTS, "data.yaml": "task: segment"})
    np.testing.assert_allclose(read_scenes(folder).split("all").boxes[0], [12, 15, 28, 30, 0])


@pytest.mark.parametrize(
    ("suffix", "content", "is_scenes"),
    [
        ("json", labelme(), True),
        ("txt", DOTA, True),
        ("txt", YOLO, True),
        ("xml", voc(), True),
        ("txt", "A tank at 17 degrees", False),
        ("json", '{"azimuth": 3}', False),
        ("json", labelme(label="FOLDER"), False),
    ],
)
def test_boxes_beside_the_images_of_two_folders_make_scenes(tree, suffix, content, is_scenes):
    for name in "inshore", "offshore":
        root = tree({f"{name}/a.{suffix}": content.replace("FOLDER", name)})
        Image.new("L", (100, 50), len(name)).save(root / name / "a.png")
    assert holds_scenes(root) == is_scenes
    if is_scenes:
        np.testing.assert_allclose(read_scenes(root).split("all").boxes, 2 * BOXES, atol=1e-4)
    else:
        assert read(root, crop=32).classes == ("inshore", "offshore")


def test_a_crowd_is_no_ship_and_keeps_its_place_when_rescaled(tree):
    content = json.loads(coco("a.png", area=77))
    content["annotations"][0]["iscrowd"] = 1
    folder = tree({"a.png": None, "all.json": json.dumps(content)})
    scenes = read_scenes(folder, size=200).split("all")
    assert scenes.boxes.tolist() == [[100, 10, 180, 50, 0]]
    assert scenes.items[0].truth().tolist() == [[*BOXES[1], 77, 0], [*BOXES[0], 300, 1]]
    content["annotations"][1]["area"] = 78
    tree({"all.json": json.dumps(content)})
    assert read_scenes(folder, size=200).split("all").digest != scenes.digest


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_scenes_over_the_memory_limit_are_refused_before_any_is_decoded(tree, monkeypatch, suffix):
    folder = tree({f"{number}.txt": YOLO for number in range(101)})
    Image.new("1", (8192, 8192)).save(first := folder / f"0.{suffix}")
    for number in range(1, 101):
        first.with_stem(str(number)).hardlink_to(first)
    monkeypatch.setattr(reader, "read_pixels", lambda *_: pytest.fail("decoded"))
    with pytest.raises(InputError, match=r"101 images .* 25.2 GiB"):
        read_scenes(folder)


def test_a_scene_of_two_bands_is_refused(tree):
    folder = tree({"a.txt": YOLO})
    bands = np.uint8(np.ones((50, 100, 2)) * [9, 200])
    tifffile.imwrite(folder / "a.tif", bands, photometric="minisblack", planarconfig="contig")
    with pytest.raises(InputError, match=r"a.tif has .*channels"):
        read_scenes(folder)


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
        ({"a.txt": "0 0.5 0.5 0.2 0.1 0.7"}, "score or an angle"),
        ({"a.txt": "0 .1 .4 .3 .4 .3 .7 .1 .7 .9"}, "score or an angle"),
        ({"a.txt": KEYPOINTS, "d.yaml": "kpt_shape: [3, 3]"}, "9 values of kpt_shape"),
        ({"a.txt": YOLO, "d.yaml": "names: [null]"}, "named null"),
        ({"a.txt": YOLO, "d.yaml": "names:\n  0:\n"}, "named nothing"),
        ({"a.xml": voc(names=("ship", " "))}, "object 2: its class is named nothing"),
        ({"all.json": coco("a.png").replace('"ship"', "null")}, "named nothing"),
        ({"a.json": labelme(label=None)}, "named nothing"),
        ({"a.json": labelme(("line", [[1, 1], [9, 9]], None))}, "shape 1 is a 'line'"),
        ({"a.json": labelme()[:-9]}, "a.json"),
        ({"a.txt": DOTA + "1 1 9 1 9 9 1 ship 0"}, "line 3"),
        ({"a.xml": rotated((20, 20, 9, 5, 45))}, "radians"),
        ({"a.xml": rotated((20, 20, 9, 5, 1), keys=("cx", "cy", "h", "w", "angle"))}, "<h> before"),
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
