"""Keeps the statistics of an encoder's BatchNorm layers right for plain images, not for the views."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from tilefuse.data import Images
from tilefuse.encoders.inference import Preprocessing
from tilefuse.utils.private_apis import BATCH_NORM

_BATCH_SIZE = 128


def freeze_statistics(norm: Any) -> None:
    """The layer then normalises by its running statistics, even in training mode. Its weights still train."""
    norm.eval().register_forward_pre_hook(_force_eval_mode)
    norm.frozen_statistics = True


def _force_eval_mode(norm: nn.Module, _: object) -> None:
    if norm.training:
        norm.training = False


@torch.no_grad()
def calibrate_batch_norm(encoder: nn.Module, images: Images) -> None:
    """Sets the running statistics to those of `images`. Frozen ones are kept.

    It runs in eval mode, so no dropout acts and SyncBatchNorm waits for no other rank.
    """
    norms = [x for x in encoder.modules() if isinstance(x, BATCH_NORM) and x.track_running_stats]
    norms = [x for x in norms if not hasattr(x, "frozen_statistics")]
    counts = dict.fromkeys(norms, 0)

    def accumulate(norm: Any, inputs: tuple[Tensor, ...]) -> None:
        """Merges this batch's moments with those so far, just before the layer uses them."""
        (x,) = inputs
        variance, mean = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0)
        counts[norm] += len(x)
        weight = len(x) / counts[norm]
        between = weight * (1 - weight) * (mean - norm.running_mean).square()
        norm.running_var.lerp_(variance, weight).add_(between)
        norm.running_mean.lerp_(mean, weight)

    if not norms:
        return
    device = next(encoder.parameters()).device
    with contextlib.ExitStack() as hooks:
        for norm in norms:
            hooks.enter_context(norm.register_forward_pre_hook(accumulate))
        for inputs, _ in Preprocessing.from_encoder(encoder).batches(images, _BATCH_SIZE, device):
            encoder.eval()(inputs)
