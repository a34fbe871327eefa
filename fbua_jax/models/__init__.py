"""Classifiers: create, freeze, save and load them."""

from fbua_jax.models.classifiers import CLASSIFIERS
from fbua_jax.models.network import Network, build, create, freeze, network_of
from fbua_jax.models.saved import Card, load, read_card, save

__all__ = [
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
]
