"""Each op in plain PyTorch: its specification, and the oracle of the tests."""

from tilefuse.reference.affinity_readout import affinity_readout
from tilefuse.reference.dual_stream import dual_stream
from tilefuse.reference.embed_visible import embed_visible
from tilefuse.reference.gather_tokens import gather_tokens
from tilefuse.reference.info_nce import info_nce
from tilefuse.reference.masked_mse import masked_mse
from tilefuse.reference.nt_xent import nt_xent
from tilefuse.reference.poly import poly
from tilefuse.reference.random_masking import random_masking
from tilefuse.reference.scatter_tokens import scatter_tokens

__all__ = [
    "affinity_readout",
    "dual_stream",
    "embed_visible",
    "gather_tokens",
    "info_nce",
    "masked_mse",
    "nt_xent",
    "poly",
    "random_masking",
    "scatter_tokens",
]
