"""The sizes of each study. Nothing here imports JAX."""

from dataclasses import dataclass, field, replace
from typing import Literal

from fbua_jax.settings import Crafting, Hardening, Recipe, SceneRecipe, Size

PresetName = Literal["quick", "cpu", "gpu", "paper"]

EIGHT = (
    "alexnet",
    "vgg11",
    "resnet50",
    "densenet121",
    "mobilenet_v2",
    "aconvnet",
    "shufflenet_v2",
    "squeezenet",
)
FIVE = ("deepfool_uap", "df_uap", "cosine_uap", "fff", "gd_uap")
BUDGETS = (8 / 255, 16 / 255, 24 / 255, 32 / 255)
MARGIN = 8  # pixels read around the crop: the most that a recipe may shift by


@dataclass(frozen=True)
class Preset:
    victims: tuple[str, ...]
    substitutes: tuple[str, ...]
    attacks: tuple[str, ...]
    focus: tuple[tuple[str, str], ...]  # the (attack, substitute) pairs that are studied further
    seeds: tuple[int, ...]
    recipe: Recipe
    recipes: dict[str, Recipe] = field(default_factory=dict)  # by architecture, where they differ
    simulated_share: float = 1  # of a recipe's epochs, spent on the easier simulated chips
    crafting: Crafting = field(default_factory=Crafting)
    craftings: dict[str, Crafting] = field(default_factory=dict)  # by attack, where they differ
    budgets: tuple[float, ...] = BUDGETS
    sweep_seeds: int | None = 1  # how many seeds the other budgets and the targeted study get
    draws: int | None = None  # of each random control; by default one a seed
    size: int | None = None  # enlarge chips to this, and add perturbations after enlarging

    def size_of(self, architecture: str, crop: Size) -> Size:
        return crop if architecture == "aconvnet" else self.size or crop

    def recipe_of(self, architecture: str, simulated: bool, epochs: int | None = None) -> Recipe:
        recipe = self.recipes.get(architecture, self.recipe)
        usual = round(recipe.epochs * (self.simulated_share if simulated else 1))
        return replace(recipe, epochs=usual if epochs is None else epochs)

    def crafting_of(self, attack: str) -> Crafting:
        return self.craftings.get(attack, self.crafting)


_PAPERS_THREE = (("cosine_uap", "mobilenet_v2"), ("df_uap", "mobilenet_v2"), ("gd_uap", "vgg11"))
_FEW_CHIPS = {"deepfool_uap": Crafting(epochs=2, chips=500)}
_SGD = Recipe(epochs=100, optimizer="sgd", rate=0.01, decay=5e-4, smoothing=0, shift=8)
_ADAMW = {
    "alexnet": Recipe(epochs=30, rate=5e-4),
    "vgg11": Recipe(epochs=20, rate=3e-4),
    "resnet50": Recipe(epochs=12, rate=1e-3),
    "densenet121": Recipe(epochs=9, rate=1e-3),
    "mobilenet_v2": Recipe(epochs=20, rate=4e-3),
    "aconvnet": Recipe(epochs=40),
    "shufflenet_v2": Recipe(epochs=40, rate=4e-3),
    "squeezenet": Recipe(epochs=60, rate=1e-3),
}
_PAPER = Preset(
    victims=EIGHT,
    substitutes=EIGHT,
    attacks=FIVE,
    focus=_PAPERS_THREE,
    seeds=(0, 1, 2),
    recipe=_SGD,
    sweep_seeds=None,
    draws=10,
    size=224,
)

PRESETS: dict[PresetName, Preset] = {
    "quick": Preset(
        victims=("aconvnet", "shufflenet_v2"),
        substitutes=("aconvnet",),
        attacks=("df_uap", "cosine_uap", "smooth_uap"),
        focus=(("cosine_uap", "aconvnet"),),
        seeds=(0, 1, 2),
        recipe=Recipe(),
        recipes=_ADAMW | {n: replace(_ADAMW[n], epochs=30) for n in ("aconvnet", "shufflenet_v2")},
        simulated_share=0.4,
        crafting=Crafting(epochs=1),
        craftings=_FEW_CHIPS,
        budgets=BUDGETS[:2],
    ),
    "cpu": Preset(
        victims=EIGHT,
        substitutes=("aconvnet", "mobilenet_v2", "vgg11"),
        attacks=FIVE,
        focus=_PAPERS_THREE,
        seeds=(0, 1, 2),
        recipe=Recipe(),
        recipes=_ADAMW,
        simulated_share=0.5,
        craftings=_FEW_CHIPS,
    ),
    "gpu": replace(
        _PAPER,
        recipe=replace(_SGD, epochs=40),
        recipes={"squeezenet": _ADAMW["squeezenet"]},  # so little SGD leaves it under-trained
        craftings=_FEW_CHIPS,
        sweep_seeds=1,
        draws=None,
    ),
    "paper": _PAPER,
}


@dataclass(frozen=True)
class ShipPreset:
    size: int  # scenes are rescaled so that their longer side is this
    width: float  # of YOLOv3
    recipe: SceneRecipe
    fold_epochs: int  # of the detectors trained on 40% of the scenes
    tuning_epochs: int  # of further training, on the scenes and their attacked copies
    folds: int
    rounds: int  # NOE's J
    candidates: int  # NOE's K
    sample: int | None  # scenes that the sweep, and the attacks on each fold's defences, get
    crafting: Crafting  # of the universal perturbation
    simulated: tuple[int, int] = (928, 232)  # training and test scenes
    budgets: tuple[float, ...] = tuple(2.0**power / 255 for power in range(-1, 7))
    seeds: tuple[int, ...] = (0,)
    attacks: tuple[str, ...] = ("fgsm", "bim", "pgd", "mi_fgsm", "noe", "df_uap")

    @property
    def tuning(self) -> SceneRecipe:
        """Resampling or a gain would change the noise that this training is about."""
        rate = self.recipe.rate / 4
        return replace(self.recipe, epochs=self.tuning_epochs, rate=rate, zoom=1, brightness=False)


_QUICK_SHIPS = ShipPreset(
    size=128,
    width=0.125,
    recipe=SceneRecipe(epochs=10, rate=4e-3),
    fold_epochs=16,
    tuning_epochs=1,
    folds=1,
    rounds=3,
    candidates=4,
    sample=32,
    crafting=Crafting(steps=40, batch=8),
    simulated=(384, 96),
)
_SHIP_PRESETS: dict[PresetName, ShipPreset] = {
    "quick": replace(_QUICK_SHIPS, size=256, fold_epochs=10),
    "cpu": ShipPreset(
        size=320,
        width=0.25,
        recipe=SceneRecipe(epochs=48),
        fold_epochs=24,
        tuning_epochs=1,
        folds=2,
        rounds=3,
        candidates=8,
        sample=48,
        crafting=Crafting(steps=100, batch=8),
    ),
    "gpu": ShipPreset(
        size=416,
        width=0.5,
        recipe=SceneRecipe(epochs=120, batch=16),
        fold_epochs=80,
        tuning_epochs=3,
        folds=3,
        rounds=3,
        candidates=8,
        sample=96,
        crafting=Crafting(batch=16),
    ),
    "paper": ShipPreset(
        size=416,
        width=1,
        recipe=SceneRecipe(epochs=300, batch=32, rate=1e-3),
        fold_epochs=300,
        tuning_epochs=15,
        folds=5,
        rounds=6,
        candidates=8,
        sample=None,
        crafting=Crafting(batch=16),
        seeds=(0, 1, 2),
    ),
}


DETECTOR = "resnet_fpn"  # what `fbua train` makes of scenes
BACKBONE = "timm/resnet18.a1_in1k"  # its first weights, on the Hugging Face Hub
DETECTOR_SIZE = 448
_DETECTOR_RECIPE = SceneRecipe(epochs=55, batch=8, rate=1.5e-3, window=224)
DETECTOR_RECIPES: dict[PresetName, SceneRecipe] = {
    "quick": replace(_DETECTOR_RECIPE, epochs=28),
    "cpu": _DETECTOR_RECIPE,
    "gpu": replace(_DETECTOR_RECIPE, epochs=120),
    "paper": replace(_DETECTOR_RECIPE, epochs=400),
}
DETECTOR_HARDENING = Hardening("pgd", 8 / 255)
DETECTOR_TUNING = replace(_DETECTOR_RECIPE, epochs=14, rate=1e-3)  # of its hardening


def ship_preset(name: PresetName, simulated: bool) -> ShipPreset:
    return _QUICK_SHIPS if simulated and name == "quick" else _SHIP_PRESETS[name]
