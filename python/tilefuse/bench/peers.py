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

    A peer from another package imports it in `build`, and is shown as not installed where that fails. One
    that is not `in_ratio` is reported, but the headline ratio and the target ignore it.
    """

    name: str
    build: Callable[..., Function]
    in_ratio: bool = True


def plain(name: str, function: Function, *, in_ratio: bool = True) -> Peer:
    return Peer(name, lambda *_: function, in_ratio)


def compiled(function: Function) -> Function:
    return torch.compile(function, fullgraph=True, dynamic=False)


def pytorch(eager: Function, to_compile: Function | None = None) -> tuple[Peer, Peer]:
    """A formula run eagerly and compiled. `to_compile` is for where the compiler prefers another spelling."""
    return plain(EAGER, eager), Peer(COMPILED, lambda *_: compiled(to_compile or eager))
