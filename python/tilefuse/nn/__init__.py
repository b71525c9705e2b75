"""Modules over the fused ops."""

from tilefuse.nn.chainzrule import ChainzRule, PolyLayer
from tilefuse.nn.clip_loss import ClipLoss
from tilefuse.nn.dino_loss import DINOLoss
from tilefuse.nn.ibot_loss import IBOTPatchLoss
from tilefuse.nn.info_nce import InfoNCE
from tilefuse.nn.koleo import KoLeoLoss
from tilefuse.nn.nt_xent import NTXentLoss
from tilefuse.nn.queue import Queue

__all__ = [
    "ChainzRule",
    "ClipLoss",
    "DINOLoss",
    "IBOTPatchLoss",
    "InfoNCE",
    "KoLeoLoss",
    "NTXentLoss",
    "PolyLayer",
    "Queue",
]
