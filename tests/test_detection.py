"""Suppression, average precision, YOLOv3 and its loss, each against another computation."""

import json
from dataclasses import replace

import jax
import numpy as np
import pytest
import toys
from faster_coco_eval import COCO, COCOeval_faster
from PIL import Image
from pycocotools import coco, cocoeval
from scipy.special import expit

from fbua_jax import Model, Output, models
from fbua_jax.core import boxes
from fbua_jax.data import Scene, Scenes, read_scenes
from fbua_jax.data.scenes import fold
from fbua_jax.evaluate import detect
from fbua_jax.evaluate.detection_metrics import measure, ratio, resamplings
from fbua_jax.losses import task_loss
from fbua_jax.models.yolo import cluster_anchors
from fbua_jax.simulate.sea import sea_scene


def random_boxes(rng, n, largest=150):
    corners = rng.uniform(0, 200, (n, 2))
    return np.c_[corners, corners + rng.uniform(5, largest, (n, 2))].astype(np.float32)


def overlap(a, b):
    width, height = (max(min(a[i + 2], b[i + 2]) - max(a[i], b[i]), 0) for i in (0, 1))
    areas = [(x[2] - x[0]) * (x[3] - x[1]) for x in (a, b)]
    return width * height / (sum(areas) - width * height)


@pytest.mark.parametrize("n", [1, 60, 900])
def test_suppression_is_the_greedy_one(n):
    rng = np.random.default_rng(n)
    found, labels, scores = random_boxes(rng, n), rng.integers(2, size=n), rng.random(n, "f4") ** 3
    kept = []
    for i in np.argsort(-scores):
        rivals = [j for j in kept if labels[j] == labels[i]]
        if scores[i] >= 0.001 and all(overlap(found[i], found[j]) <= 0.45 for j in rivals):
            kept.append(i)
    rows = np.asarray(jax.jit(boxes.suppress)(found, labels, scores))
    np.testing.assert_allclose(rows[rows[:, 5] > 0], np.c_[found, labels, scores][kept[:100]])


def noisy_detections(seed, images=12, classes=2):
    rng, truths, detections = np.random.default_rng(seed), [], []
    for _ in range(images):
        ships = random_boxes(rng, rng.integers(5))
        truths.append(np.c_[ships, rng.integers(classes, size=len(ships))])
        near = truths[-1].repeat(2, 0) + rng.normal(0, 1, (2 * len(ships), 5)) * [2, 2, 0, 0, 0]
        found = np.r_[near, np.c_[random_boxes(rng, 3), rng.integers(classes, size=3)]]
        found = found[(rng.random(len(found)) < 0.7) & (found[:, 2:4] > found[:, :2]).all(1)]
        detections.append(np.c_[found, rng.random(len(found))])
    return truths, detections


def test_average_precision_agrees_with_faster_coco_eval():
    truths, detections = noisy_detections(0)

    def annotations(images):
        return [
            {"image_id": i + 1, "category_id": int(b[4]) + 1, "bbox": [*b[:2], *(b[2:4] - b[:2])]}
            | {"area": np.prod(b[2:4] - b[:2]), "iscrowd": 0, "score": b[-1]}
            for i, image in enumerate(images)
            for b in image
        ]

    truth = COCO(
        {
            "images": [{"id": i + 1} for i in range(len(truths))],
            "categories": [{"id": 1, "name": "a"}, {"id": 2, "name": "b"}],
            "annotations": [box | {"id": i + 1} for i, box in enumerate(annotations(truths))],
        }
    )
    peer = COCOeval_faster(truth, truth.loadRes(annotations(detections)), "bbox")
    peer.evaluate(), peer.accumulate(), peer.summarize()
    ours = measure(truths, detections)
    got = [ours.ap[0, 0], ours.ap50[0, 0], *ours.ap[1:, 0]]
    np.testing.assert_allclose(got, np.array(peer.stats)[[0, 1, 3, 4, 5]], atol=1e-6)


def test_crowds_and_areas_count_as_in_pycocotools(tmp_path):
    rng, (truths, detections) = np.random.default_rng(0), noisy_detections(2)

    def annotation(image, box):
        bbox = [*box[:2], *(box[2:4] - box[:2])]
        return {"image_id": image, "category_id": int(box[4]), "bbox": bbox}

    ships = [annotation(i, box) for i, image in enumerate(truths) for box in image]
    for number, ship in enumerate(ships, 1):
        area = rng.uniform(0.02, 1) * np.prod(ship["bbox"][2:])
        ship |= {"id": number, "area": area, "iscrowd": int(number % 4 == 0)}
    content = {
        "images": [{"id": i, "file_name": f"{i}.png"} for i in range(len(truths))],
        "categories": [{"id": 0, "name": "a"}, {"id": 1, "name": "b"}],
        "annotations": ships,
    }
    (tmp_path / "all.json").write_text(json.dumps(content))
    for image in content["images"]:
        Image.new("L", (350, 350)).save(tmp_path / image["file_name"])
    truth = coco.COCO(tmp_path / "all.json")
    found = [
        annotation(i, b) | {"score": b[5]} for i, image in enumerate(detections) for b in image
    ]
    peer = cocoeval.COCOeval(truth, truth.loadRes(found), "bbox")
    peer.evaluate(), peer.accumulate(), peer.summarize()
    scenes = read_scenes(tmp_path, size=175).split("all")
    ours = measure([scene.truth() for scene in scenes.items], detections)
    got = [ours.ap[0, 0], ours.ap50[0, 0], *ours.ap[1:, 0]]
    np.testing.assert_allclose(got, peer.stats[[0, 1, 3, 4, 5]], atol=1e-6)
    assert len(ours.found) == len(scenes.boxes) == len(ships) - len(ships) // 4


def test_a_detection_on_a_crowd_is_neither_a_find_nor_a_false_alarm():
    scene = Scene("a", np.zeros((99, 99)), [[0, 0, 9, 9, 0]], crowds=[[20, 20, 90, 90, 0]])
    found = np.array([[30, 30, 40, 40, 0, 0.9], [50, 50, 60, 60, 0, 0.9], [0, 0, 9, 9, 0, 0.8]])
    got = measure([scene.truth()], [found])
    assert (got.ap50[0, 0], got.precision().value, got.recall().value) == pytest.approx((1, 1, 1))
    assert got.claims.tolist() == [1] and Scenes((scene,), ("ship",)).most_detections == 100


@pytest.mark.parametrize(("ships", "limit"), [(120, 300), (300, 600)])
def test_every_ship_of_a_crowded_scene_can_be_found(ships, limit):
    corners = 6.0 * np.c_[np.divmod(np.arange(ships), 20)]
    scene = Scene("a", np.zeros((128, 128)), np.c_[corners, corners + 5, np.zeros(ships)])
    assert Scenes((scene,), ("ship",)).most_detections == limit
    output = Output(np.full((ships, 2), 3, np.float32), (), scene.boxes[:, :4])
    found = np.asarray(
        jax.jit(boxes.detections, static_argnums=2)(output, np.array([128, 128]), limit)
    )
    got = measure([scene.boxes], [found[found[:, 5] > 0]])
    assert (got.ap50[0, 0], got.recall().value) == pytest.approx((1, 1))


def test_an_interval_over_images_is_as_wide_as_the_binomial_one_of_images():
    # Each image has ten ships, which are all found or all lost: 100 trials, not 1,000.
    rate = ratio(np.repeat([10, 0], [70, 30]), np.full(100, 10))
    assert (rate.low, rate.high) == pytest.approx((0.61, 0.79), abs=0.015)


def test_each_resampling_is_the_library_on_the_images_drawn():
    truths, detections = noisy_detections(1)
    ours = measure(truths, detections)
    for number in 1, 2, 3:
        drawn = np.repeat(range(len(truths)), resamplings(len(truths))[number].astype(int))
        again = measure([truths[i] for i in drawn], [detections[i] for i in drawn])
        np.testing.assert_allclose(ours.ap50[:, number], again.ap50[:, 0], atol=5e-3)
        np.testing.assert_allclose(ours.ap[:, number], again.ap[:, 0], atol=5e-3)


def test_nothing_found_one_exact_find_and_a_false_alarm_on_open_sea():
    ship, nothing = np.array([[10, 10, 30, 40, 0]]), np.zeros((0, 6))
    missed = measure([ship], [nothing])
    assert (missed.ap[0, 0], missed.recall().value, missed.precision()) == (0, 0, None)
    exact = measure([ship, nothing[:, :5]], [np.c_[ship, 0.8], nothing])
    assert exact.ap[0, 0] == pytest.approx(1) and exact.precision().low < 0.5
    alarmed = measure([ship, nothing[:, :5]], [np.c_[ship, 0.8], np.c_[ship, 0.9]])
    assert (alarmed.ap50[0, 0], alarmed.precision().value) == pytest.approx((0.5, 0.5))
    assert alarmed.success(exact).value == 0
    assert measure([ship, nothing[:, :5]], [np.c_[ship, 0.1], nothing]).success(exact).value == 1
    assert np.isnan(measure([nothing[:, :5]], [nothing]).ap50).all()


def test_the_loss_is_the_sum_that_a_loop_gives():
    rng = np.random.default_rng(0)
    cells = [(x, y) for y in (4, 12, 20) for x in (4, 12, 20)]
    priors = np.float32([[*cell, side, side, 8] for cell in cells for side in (10, 60)])
    ship = np.float32([8, 7, 19, 15, 1])  # its centre is right of and above that of cell (12, 12)
    found = np.float32(ship[:4] + rng.normal(0, 1.2, (len(priors), 4)))
    logits, expected = rng.normal(size=(len(priors), 3)).astype("f4"), 0
    for prior, box, (objectness, *classes) in zip(priors, found, expit(logits), strict=True):
        if prior[2] == 10 and tuple(prior[:2]) in [(12, 12), (20, 12), (12, 4)]:
            hull = np.prod(np.maximum(box, ship[:4])[2:] - np.minimum(box, ship[:4])[:2])
            union = (np.prod(box[2:] - box[:2]) + 88) / (1 + overlap(box, ship))
            expected += 3 * (2 - overlap(box, ship) - union / hull)
            expected -= np.log(objectness * (1 - classes[0]) * classes[1])
        elif overlap(box, ship) <= 0.7:
            expected -= np.log(1 - objectness)
    labels = np.float32([[ship, [0, 0, 1, 1, -1]]])
    loss = task_loss(Output(logits[None], (), found[None], priors), labels)
    assert loss[0] == pytest.approx(expected, rel=1e-5)


def test_yolov3_has_the_published_size():
    # Darknet's yolov3.cfg, 80 classes: 61,949,149 parameters, 576 of them for two more colours.
    shapes = models.build("yolov3", 80, 416).shapes()["params"]
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes)) == 61_949_149 - 576


def test_a_narrow_yolov3_keeps_its_anchors_and_answers_when_saved(tmp_path):
    network, rng = models.build("yolov3", 1, 64, width=1 / 16), np.random.default_rng(0)
    variables = jax.tree.map(lambda x: np.float32(rng.uniform(0, 0.1, x.shape)), network.shapes())
    sides = np.repeat([[4.0 * k, 3.0 * k] for k in range(1, 10)], 3, 0)
    models.save(models.with_anchors(network.bind(variables, ("ship",)), sides), tmp_path)
    output = jax.jit(Model.__call__)(models.load(tmp_path), np.zeros((1, 32, 64, 1), np.float32))
    assert output.boxes.shape == (1, 3 * (4 * 8 + 2 * 4 + 2), 4)
    assert {tuple(prior) for prior in np.asarray(output.priors)[:, 2:]} == {
        (4 * k, 3 * k, 8 << (k - 1) // 3) for k in range(1, 10)
    }


def test_anchors_find_the_clusters():
    centres = np.array([[10, 12], [40, 15], [30, 90]])
    sides = centres.repeat((50, 30, 20), 0) * np.random.default_rng(0).normal(1, 0.03, (100, 2))
    np.testing.assert_allclose(cluster_anchors(sides, 3), centres, rtol=0.03)


def test_folds_part_the_scenes_and_keep_duplicates_together():
    scenes = toys.scenes(100)
    twice = scenes.joined(scenes.take(range(20)))
    parts = [[set(part.ids) for part in fold(twice, number)] for number in (0, 1)]
    for train, test, held_out in parts:
        assert (len(train), len(test), len(held_out)) == (40, 20, 40)
        assert len(train | test | held_out) == 100
    assert not parts[0][2] & parts[1][2]


def test_detections_do_not_depend_on_the_other_scenes():
    model = models.freeze(models.create("toys:Spotter", jax.random.key(0), 1, 64))
    scenes = toys.scenes(3, shape=(40, 96)).joined(toys.scenes(2, shape=(96, 50)))
    crowded = replace(scenes.items[3], boxes=[[0, 0, 9, 9, 0]] * 120)
    scenes = replace(scenes, items=(*scenes.items[:3], crowded, scenes.items[4]))
    together = detect.detect(model, scenes)
    assert together.shape == (5, 300, 6) and (together[3, :, 5] > 0).sum() > 100
    np.testing.assert_allclose(together[3], detect.detect(model, scenes.take([3]))[0], atol=1e-4)
    assert together[3, :, 2].max() <= 50 and together[0, :, 3].max() <= 40


def test_simulated_ships_are_brighter_than_their_sea():
    for seed in range(8):
        image, ships = sea_scene(np.random.default_rng(seed), 128)
        assert image.tobytes() == sea_scene(np.random.default_rng(seed), 128)[0].tobytes()
        for left, top, right, bottom in ships:
            assert image[top:bottom, left:right].mean() > 1.3 * np.percentile(image, 30)
