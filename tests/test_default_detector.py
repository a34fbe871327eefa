"""The default detector: its backbone, its loss, its training batches, and its hardening."""

from dataclasses import replace

import huggingface_hub
import jax
import numpy as np
import pytest
import toys
from safetensors.numpy import save_file
from scipy.special import expit

from fbua_jax import InputError, Model, Output, models, train
from fbua_jax.auditing import hardening
from fbua_jax.auditing.options import HardenOptions
from fbua_jax.evaluate import detect
from fbua_jax.jobs.datasets import Data, in_memory
from fbua_jax.jobs.store import Store
from fbua_jax.jobs.training import trained
from fbua_jax.losses import task_loss
from fbua_jax.models.backbone import _layers, backbone_file, read_backbone, with_backbone
from fbua_jax.settings import Hardening, Preprocessing, SceneRecipe
from fbua_jax.train.augment_scenes import scene_batches
from fbua_jax.train.defences import TrainStep
from fbua_jax.train.detector_defences import detector_defence

WIDTH = 1 / 8


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    """A random ResNet18 in which seven channels of eight are dead, so that slimming loses none."""
    rng, weights = np.random.default_rng(0), {}
    for path, (conv, norm, shape) in _layers().items():
        alive = np.arange(shape[0]) % 8 == (5 if path[-1] == "conv1" else 2)
        weights[f"{conv}.weight"] = rng.normal(0, 3 / np.prod(shape[1:]) ** 0.5, shape)
        for field, mean in ("weight", 1), ("bias", 0), ("running_mean", 0), ("running_var", 2):
            values = mean + rng.uniform(-0.3, 0.3, shape[0])
            weights[f"{norm}.{field}"] = values if "running" in field else values * alive
    folder = tmp_path_factory.mktemp("backbone")
    save_file({name: np.float32(x) for name, x in weights.items()}, folder / "model.safetensors")
    return folder


def test_the_backbone_computes_what_torchvision_does(backbone):
    torch, torchvision = map(pytest.importorskip, ["torch", "torchvision"])
    weights, peer = read_backbone(backbone_file(backbone)), torchvision.models.resnet18().eval()
    keys = peer.load_state_dict({k: torch.tensor(x) for k, x in weights.items()}, strict=False)
    assert all(key.startswith(("layer4", "fc")) for key in keys.missing_keys)
    pixels = Preprocessing(64, mean=0.25, std=0.5)
    network = models.build("resnet_fpn", 1, 64, pixels, tuned=False, width=WIDTH)
    blank = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), network.shapes())
    images = np.random.default_rng(1).random((1, 64, 64, 1), np.float32)
    model = with_backbone(network.bind(blank, ("ship",)), weights)
    ours = jax.jit(Model.__call__)(model, images).features[12]  # the stem, and two for each block
    # Our stem pads with the mean that it was told.
    padded = torch.tensor(np.pad(images[0, ..., 0], 3, constant_values=0.25)).expand(1, 3, 70, 70)
    normalise = torchvision.transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    peer.conv1.padding = 0
    with torch.no_grad():
        theirs = torch.nn.Sequential(*list(peer.children())[:7])(normalise(padded)).numpy()
    assert theirs.max() > 0.1
    np.testing.assert_allclose(ours, theirs[:, 2::8].transpose(0, 2, 3, 1), atol=2e-3)


def overlap(a, b):
    shared = np.prod((np.minimum(a[2:4], b[2:4]) - np.maximum(a[:2], b[:2])).clip(0))
    return shared / (np.prod(a[2:4] - a[:2]) + np.prod(b[2:4] - b[:2]) - shared)


@pytest.mark.parametrize("graded", [True, False])
def test_the_aligned_loss_is_the_sum_that_a_loop_gives(graded):
    rng = np.random.default_rng(0)
    cells = np.float32([[x, y, 8] for y in range(4, 64, 8) for x in range(4, 64, 8)])
    # Two ships that overlap, and one that lies between the cells' centres.
    ships = np.float32([[2, 2, 38, 38, 0], [10, 10, 46, 46, 1], [53, 54, 58, 59, 0]])
    found = np.tile(cells[:, :2], 2) + rng.uniform(10, 20, (64, 4)) * [-1, -1, 1, 1]
    logits, owners = rng.normal(size=(64, 3)), {}
    fits = np.array([[overlap(ship, box) + 1e-3 for box in found] for ship in ships])
    merits = expit(logits[:, 0]) ** 0.5 * fits**6
    for row, ship in enumerate(ships):
        centre, reach = (ship[:2] + ship[2:4]) / 2, np.maximum((ship[2:4] - ship[:2]) / 2, 8)
        near = [i for i, cell in enumerate(cells) if (abs(cell[:2] - centre) < reach).all()]
        for i in sorted(near, key=lambda i: -merits[row, i])[:10]:
            owners[i] = max(owners.get(i, row), row, key=lambda row: fits[row, i])
    assert set(owners.values()) == {0, 1, 2} and len(owners) < 24
    expected = 0
    for i, (box, (score, *classes)) in enumerate(zip(found, expit(logits), strict=True)):
        wanted = 0
        if i in owners:
            row = owners[i]
            ship, fellows = ships[row], [j for j in owners if owners[j] == row]
            share, fit = merits[row, i] / merits[row, fellows].max(), overlap(ship, box)
            wanted = share * fits[row, fellows].max() if graded else 1
            hull = np.prod(np.maximum(box, ship[:4])[2:] - np.minimum(box, ship[:4])[:2])
            union = (np.prod(box[2:] - box[:2]) + np.prod(ship[2:4] - ship[:2])) / (1 + fit)
            named = classes[int(ship[4])] * (1 - classes[1 - int(ship[4])])
            expected += share * (3 * (2 - fit - union / hull) - np.log(named))
        expected -= wanted * np.log(score) + (1 - wanted) * np.log(1 - score)
    output = Output(np.float32(logits[None]), (), np.float32(found[None]), cells)
    labels = np.float32([[*ships, [0, 0, 1, 1, -1]]])
    assert jax.jit(task_loss)(output, labels, 0.1 * graded)[0] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("offset", [(0, 0), (1, 2)])
def test_augmented_boxes_lie_on_their_ships_as_the_labels_do(offset):
    scenes = toys.scenes(10, shape=(150, 200))  # whose ships are near a corner
    scenes = scenes.joined(toys.scenes(5))  # and these are smaller than some tiles
    shift = np.array([*offset, *offset, 0])
    scenes = replace(scenes, items=tuple(replace(s, boxes=s.boxes - shift) for s in scenes.items))
    draw = scene_batches(scenes, SceneRecipe(brightness=False, window=160))
    batch = draw(np.random.default_rng(0), np.zeros((1, 40)))
    assert batch.images.shape == (1, 40, 160, 160, 1)
    bright = batch.images[0, ..., 0] > 0.45
    covered = np.zeros_like(bright)
    for window, ships in zip(covered, batch.labels[0], strict=True):
        for left, top, right, bottom, _ in np.rint(ships[ships[:, 4] >= 0] + shift).astype(int):
            window[top:bottom, left:right] = True
    assert covered.sum() > 10_000 and (covered & bright).sum() > 0.9 * (covered | bright).sum()


def test_train_makes_a_detector_of_scenes_unasked(fbua, backbone, tmp_path):
    splits = {"train": toys.scenes(128), "val": toys.scenes(10, seed=1)}
    data, out = toys.write_yolo(tmp_path / "sea", splits), tmp_path / "model"
    how = "--size", 64, "--width", WIDTH, "--epochs", 6, "--rate", 5e-3, "--backbone", backbone
    assert fbua("train", "--data", data, *how, "--out", out)[0] == 0
    card = models.read_card(out)
    assert card.architecture == "resnet_fpn" and card.training["backbone"]
    assert float(toys.results(out, metric="ap50")[0]["value"]) > 0.8


def test_a_backbone_that_cannot_be_had_is_explained(fbua, chips_folder, tmp_path, monkeypatch):
    def offline(*arguments, **options):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    data = toys.write_yolo(tmp_path / "sea", {"train": toys.scenes(3), "val": toys.scenes(3, 1)})
    save_file({"conv1.weight": np.zeros(3)}, other := tmp_path / "other.safetensors")
    (text := tmp_path / "text").write_text("no weights")
    for options, message in [
        ((), "--backbone none"),
        (("--backbone", tmp_path), "there is no file"),
        (("--backbone", other), "not a ResNet18"),
        (("--backbone", text), "not a ResNet18"),
        (("--width", 2), "Add --backbone none"),
        (("--model", "yolov3", "--backbone", other), "applies to resnet_fpn"),
        (("--data", chips_folder), "--model is needed"),
    ]:
        command = toys.overriding("train", "--data", data, "--out", tmp_path / "m", *options)
        status, _, errors = fbua(*command)
        assert status == 2 and message in errors


def test_hardening_changes_a_saved_detector_within_its_budget(tmp_path):
    scenes, store = toys.scenes(128), Store(tmp_path)
    split = in_memory("sea", scenes)
    data = Data("sea", scenes.classes, Preprocessing(64), split, split)
    base = trained("toys:Spotter", data, SceneRecipe(epochs=3, batch=8, rate=0.01), 0, store)
    hardened, _ = hardening.hardened(base, HardenOptions(eps=("0.1",), epochs=4), store)
    assert models.read_card(store.run(hardened.job)).training["defence"] == "pgd"
    batch = detect.letterbox(scenes, range(16), (64, 64))
    batch = replace(batch, ids=np.arange(16))

    @jax.jit
    def attacked(model):
        step = TrainStep(jax.random.key(0), model, batch, 0.1, None, None)
        images, _ = detector_defence("pgd").perturb(step)
        return images, task_loss(model(images), batch.labels).mean()

    images, before = attacked(base.unfrozen)
    used = np.sqrt(((images - batch.images)[:, :40] ** 2).mean((1, 2, 3)))
    np.testing.assert_allclose(used, np.tile([0.1, 0.1, 0.1, 0], 4), atol=1e-3)
    assert attacked(hardened.unfrozen)[1] < 0.8 * before
    with pytest.raises(InputError, match="defence for a detector 'universal'"):
        train.train(base.unfrozen, scenes, SceneRecipe(), hardening=Hardening())
