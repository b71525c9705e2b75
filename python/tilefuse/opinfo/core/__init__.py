"""The types and helpers that an op's `OpInfo` is written with."""

from tilefuse.opinfo.core.call import Call
from tilefuse.opinfo.core.case import MIB, Case, RandomInputs, Suite, Target
from tilefuse.opinfo.core.compile_case import H100_BFLOAT16, H100_FLOAT32, CompileCase, empty, size_one_case
from tilefuse.opinfo.core.info import OpInfo
from tilefuse.opinfo.core.peers import Function, Peer, eager_peer, formula_peers, variant_peers

__all__ = [
    "H100_BFLOAT16",
    "H100_FLOAT32",
    "MIB",
    "Call",
    "Case",
    "CompileCase",
    "Function",
    "OpInfo",
    "Peer",
    "RandomInputs",
    "Suite",
    "Target",
    "eager_peer",
    "empty",
    "formula_peers",
    "size_one_case",
    "variant_peers",
]
