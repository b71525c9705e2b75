"""Peers: the baseline implementations that an op is timed against."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

Function = Callable[..., Any]

EAGER = "eager"
COMPILED = "torch.compile"


@dataclass(frozen=True)
class Peer:
    """`build` takes a case's arguments and returns the function to time on them. `build` is not timed.

    A peer from another package imports it in `build`, and is reported as not installed if that fails.
    """

    name: str
    build: Callable[..., Function]
    eager: bool = False  # plain PyTorch: needs no compiler and no other package

    @property
    def compiles(self) -> bool:
        return self.name.endswith(COMPILED)


def compiled(function: Function) -> Function:
    return torch.compile(function, fullgraph=True, dynamic=False)


def eager_peer(name: str, function: Function) -> Peer:
    return Peer(name, lambda *_: function, eager=True)


def formula_peers(eager: Function, to_compile: Function | None = None) -> tuple[Peer, Peer]:
    """The op's formula, eager and compiled. Give `to_compile` if another form compiles to faster code."""
    return eager_peer(EAGER, eager), Peer(COMPILED, lambda *_: compiled(to_compile or eager))


def variant_peers(name: str, function: Function) -> tuple[Peer, Peer]:
    """Another algorithm for the op in plain PyTorch, eager and compiled."""
    return eager_peer(name, function), Peer(f"{name}, {COMPILED}", lambda *_: compiled(function))
