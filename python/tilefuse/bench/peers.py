"""The other ways to compute an op."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

Function = Callable[..., Any]

EAGER = "eager"
COMPILED = "torch.compile"


@dataclass(frozen=True)
class Peer:
    """`build` takes a case's arguments and returns the function to time on them. It is not timed itself.

    A peer from another package imports it in `build`, and is shown as not installed where that fails.
    """

    name: str
    build: Callable[..., Function]
    eager: bool = False  # plain PyTorch: it needs no compiler and no other package

    @property
    def compiles(self) -> bool:
        return self.name.endswith(COMPILED)


def plain(name: str, function: Function) -> Peer:
    return Peer(name, lambda *_: function, eager=True)


def compiled(function: Function) -> Function:
    return torch.compile(function, fullgraph=True, dynamic=False)


def pytorch(eager: Function, to_compile: Function | None = None) -> tuple[Peer, Peer]:
    """A formula run eagerly and compiled. `to_compile` is for where the compiler prefers another spelling."""
    return plain(EAGER, eager), Peer(COMPILED, lambda *_: compiled(to_compile or eager))


def plain_and_compiled(name: str, function: Function) -> tuple[Peer, Peer]:
    """Another algorithm for the op in plain PyTorch, run eagerly and compiled."""
    return plain(name, function), Peer(f"{name}, {COMPILED}", lambda *_: compiled(function))
