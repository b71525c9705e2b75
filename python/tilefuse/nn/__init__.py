"""Modules over the fused ops."""

from tilefuse.nn.chainzrule import ChainzRule, PolyLayer

__all__ = ["ChainzRule", "PolyLayer"]
