"""Fused kernels for self-supervised learning and ChainzRule networks."""

from tilefuse import integrations, nn, reference
from tilefuse.backends import backend
from tilefuse.backends.tuning.budget import memory_budget, set_memory_budget
from tilefuse.nn.gradient_cache import cached_backward
from tilefuse.ops.affinity_readout import affinity_readout
from tilefuse.ops.dino_head_loss import dino_head_loss
from tilefuse.ops.dino_loss import dino_loss
from tilefuse.ops.dual_stream import dual_stream
from tilefuse.ops.ema_update import ema_update_
from tilefuse.ops.embed_visible import embed_visible
from tilefuse.ops.gather_tokens import gather_tokens
from tilefuse.ops.ibot_head_loss import ibot_head_loss
from tilefuse.ops.ibot_loss import ibot_loss
from tilefuse.ops.info_nce import info_nce
from tilefuse.ops.info_nce_bound import info_nce_bound
from tilefuse.ops.knn import knn
from tilefuse.ops.koleo import koleo
from tilefuse.ops.masked_mse import masked_mse
from tilefuse.ops.nt_xent import nt_xent
from tilefuse.ops.poly import poly
from tilefuse.ops.propagate_labels import propagate_labels
from tilefuse.ops.random_masking import random_masking
from tilefuse.ops.scatter_tokens import scatter_tokens
from tilefuse.ops.siglip_loss import siglip_loss
from tilefuse.ops.sinkhorn import sinkhorn, sinkhorn_center
from tilefuse.ops.supcon import supcon

__version__ = "0.1.0"

__all__ = [
    "affinity_readout",
    "backend",
    "cached_backward",
    "dino_head_loss",
    "dino_loss",
    "dual_stream",
    "ema_update_",
    "embed_visible",
    "gather_tokens",
    "ibot_head_loss",
    "ibot_loss",
    "info_nce",
    "info_nce_bound",
    "integrations",
    "knn",
    "koleo",
    "masked_mse",
    "memory_budget",
    "nn",
    "nt_xent",
    "poly",
    "propagate_labels",
    "random_masking",
    "reference",
    "scatter_tokens",
    "set_memory_budget",
    "siglip_loss",
    "sinkhorn",
    "sinkhorn_center",
    "supcon",
]
