"""Fused kernels for self-supervised learning and ChainzRule networks."""

from tilefuse import nn, reference
from tilefuse.backends import backend
from tilefuse.ops.affinity_readout import affinity_readout
from tilefuse.ops.dual_stream import dual_stream
from tilefuse.ops.embed_visible import embed_visible
from tilefuse.ops.gather_tokens import gather_tokens
from tilefuse.ops.info_nce import info_nce
from tilefuse.ops.masked_mse import masked_mse
from tilefuse.ops.nt_xent import nt_xent
from tilefuse.ops.poly import poly
from tilefuse.ops.random_masking import random_masking
from tilefuse.ops.scatter_tokens import scatter_tokens

__version__ = "0.1.0"

__all__ = [
    "affinity_readout",
    "backend",
    "dual_stream",
    "embed_visible",
    "gather_tokens",
    "info_nce",
    "masked_mse",
    "nn",
    "nt_xent",
    "poly",
    "random_masking",
    "reference",
    "scatter_tokens",
]
