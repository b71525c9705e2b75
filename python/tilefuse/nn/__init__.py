"""Modules over the fused ops."""

from tilefuse.nn.chainzrule import ChainzRule, PolyLayer
from tilefuse.nn.clip_loss import ClipLoss
from tilefuse.nn.decorrelation import BarlowTwinsLoss, VICRegLoss
from tilefuse.nn.dino_loss import DINOLoss
from tilefuse.nn.ibot_loss import IBOTPatchLoss
from tilefuse.nn.info_nce import InfoNCE
from tilefuse.nn.koleo import KoLeoLoss
from tilefuse.nn.nt_xent import NTXentLoss
from tilefuse.nn.queue import Queue
from tilefuse.nn.siglip_loss import SigLipLoss
from tilefuse.nn.supcon import SupConLoss

__all__ = [
    "BarlowTwinsLoss",
    "ChainzRule",
    "ClipLoss",
    "DINOLoss",
    "IBOTPatchLoss",
    "InfoNCE",
    "KoLeoLoss",
    "NTXentLoss",
    "PolyLayer",
    "Queue",
    "SigLipLoss",
    "SupConLoss",
    "VICRegLoss",
]
