"""Compares each back end on this machine with the references, for `tilefuse check` and for the tests.

The `*_call` functions build calls on random float32 CPU tensors. Their default sizes are odd, so that they
end inside a kernel's tile.
"""

from tilefuse.check.accuracy import NEIGHBOURS, ULPS, Error, measure
from tilefuse.check.machine import Target, targets
from tilefuse.check.runner import Check, run_checks
from tilefuse.check.samples import SAMPLES, sample
from tilefuse.opinfo.affinity_readout import affinity_readout_call
from tilefuse.opinfo.core import Call
from tilefuse.opinfo.dino_head_loss import dino_head_loss_call
from tilefuse.opinfo.dino_loss import dino_loss_call
from tilefuse.opinfo.dual_stream import dual_stream_call
from tilefuse.opinfo.ema_update import ema_update_call
from tilefuse.opinfo.embed_visible import embed_visible_call
from tilefuse.opinfo.gather_tokens import gather_tokens_call
from tilefuse.opinfo.ibot_head_loss import ibot_head_loss_call
from tilefuse.opinfo.ibot_loss import ibot_loss_call
from tilefuse.opinfo.info_nce import info_nce_call
from tilefuse.opinfo.knn import knn_call
from tilefuse.opinfo.koleo import koleo_call
from tilefuse.opinfo.masked_mse import masked_mse_call
from tilefuse.opinfo.nt_xent import nt_xent_call
from tilefuse.opinfo.poly import poly_call
from tilefuse.opinfo.propagate_labels import propagate_labels_call
from tilefuse.opinfo.scatter_tokens import scatter_tokens_call
from tilefuse.opinfo.siglip_loss import siglip_loss_call
from tilefuse.opinfo.sinkhorn import sinkhorn_call
from tilefuse.opinfo.supcon import supcon_call

__all__ = [
    "NEIGHBOURS",
    "SAMPLES",
    "ULPS",
    "Call",
    "Check",
    "Error",
    "Target",
    "affinity_readout_call",
    "dino_head_loss_call",
    "dino_loss_call",
    "dual_stream_call",
    "ema_update_call",
    "embed_visible_call",
    "gather_tokens_call",
    "ibot_head_loss_call",
    "ibot_loss_call",
    "info_nce_call",
    "knn_call",
    "koleo_call",
    "masked_mse_call",
    "measure",
    "nt_xent_call",
    "poly_call",
    "propagate_labels_call",
    "run_checks",
    "sample",
    "scatter_tokens_call",
    "siglip_loss_call",
    "sinkhorn_call",
    "supcon_call",
    "targets",
]
