"""Safeguards for torch. Its operators check their own arguments, so it needs few."""

from __future__ import annotations

from typing import Any

from tensorpost.codecs.presets.checking import count, need
from tensorpost.registry.safeguards import Safeguard


def _recurrent_state(_: object, state: Any) -> None:
    """`__setstate__` may make names for each layer, so the state must list as many layers."""
    need(type(state) is dict, "it has no attributes")
    layers = state.get("all_weights", state.get("_all_weights"))
    need(type(layers) is list, "it has no list of weights")
    need(count("num_layers", state["num_layers"]) <= len(layers), "num_layers is wrong")


SAFEGUARDS = {"RNNBase": Safeguard(check_state=_recurrent_state)}
