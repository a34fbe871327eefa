"""Classifiers and detectors: create, freeze, save and load them."""

from fbua_jax.models.classifiers import CLASSIFIERS
from fbua_jax.models.freezing import freeze
from fbua_jax.models.network import BUILT_IN, Network, build, create, network_of
from fbua_jax.models.saved import Card, load, read_card, save
from fbua_jax.models.yolo import with_anchors

__all__ = [
    "BUILT_IN",
    "CLASSIFIERS",
    "Card",
    "Network",
    "build",
    "create",
    "freeze",
    "load",
    "network_of",
    "read_card",
    "save",
    "with_anchors",
]
