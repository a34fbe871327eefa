"""The three sizes of the transfer study. Nothing here imports JAX."""

from dataclasses import dataclass, field, replace
from typing import Literal

from fbua_jax.settings import Crafting, Recipe

PresetName = Literal["quick", "cpu", "paper"]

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

    def size_of(self, architecture: str, crop: int) -> int:
        return crop if architecture == "aconvnet" else self.size or crop

    def recipe_of(
        self,
        architecture: str,
        simulated: bool,
        epochs: int | None = None,
        brightness: bool = False,
    ) -> Recipe:
        recipe = self.recipes.get(architecture, self.recipe)
        own = round(recipe.epochs * (self.simulated_share if simulated else 1))
        return replace(recipe, epochs=own if epochs is None else epochs, brightness=brightness)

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

PRESETS: dict[PresetName, Preset] = {
    "quick": Preset(
        victims=("aconvnet", "shufflenet_v2"),
        substitutes=("aconvnet",),
        attacks=("df_uap", "cosine_uap", "smooth_uap"),
        focus=(("cosine_uap", "aconvnet"),),
        seeds=(0, 1, 2),
        recipe=Recipe(),
        recipes=_ADAMW | {"aconvnet": Recipe(epochs=30)},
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
    "paper": Preset(
        victims=EIGHT,
        substitutes=EIGHT,
        attacks=FIVE,
        focus=_PAPERS_THREE,
        seeds=(0, 1, 2),
        recipe=_SGD,
        sweep_seeds=None,
        draws=10,
        size=224,
    ),
}
