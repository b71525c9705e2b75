"""Each op in plain PyTorch: its specification, and the oracle of the tests."""

from tilefuse.reference.affinity_readout import affinity_readout
from tilefuse.reference.dino_head_loss import dino_head_loss
from tilefuse.reference.dino_loss import dino_loss
from tilefuse.reference.dual_stream import dual_stream
from tilefuse.reference.ema_update import ema_update_
from tilefuse.reference.embed_visible import embed_visible
from tilefuse.reference.gather_tokens import gather_tokens
from tilefuse.reference.ibot_head_loss import ibot_head_loss
from tilefuse.reference.ibot_loss import ibot_loss
from tilefuse.reference.info_nce import info_nce
from tilefuse.reference.info_nce_bound import info_nce_bound
from tilefuse.reference.knn import knn
from tilefuse.reference.koleo import koleo
from tilefuse.reference.masked_mse import masked_mse
from tilefuse.reference.nt_xent import nt_xent
from tilefuse.reference.poly import poly
from tilefuse.reference.propagate_labels import propagate_labels
from tilefuse.reference.random_masking import random_masking
from tilefuse.reference.scatter_tokens import scatter_tokens
from tilefuse.reference.siglip_loss import siglip_loss
from tilefuse.reference.sinkhorn import sinkhorn, sinkhorn_center
from tilefuse.reference.supcon import supcon

__all__ = [
    "affinity_readout",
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
    "knn",
    "koleo",
    "masked_mse",
    "nt_xent",
    "poly",
    "propagate_labels",
    "random_masking",
    "scatter_tokens",
    "siglip_loss",
    "sinkhorn",
    "sinkhorn_center",
    "supcon",
]
