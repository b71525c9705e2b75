"""Each loss module, the arguments of its training steps, and a way to run them."""

import dataclasses
from collections.abc import Callable

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import tilefuse

WIDTH = 12


def _trainable(*shape):
    return torch.randn(shape).requires_grad_()


def _pairs(batch):
    return _trainable(batch, WIDTH), _trainable(batch, WIDTH)


def _views(batch):
    return [torch.randn(batch, WIDTH) for _ in range(2)], [_trainable(batch, WIDTH) for _ in range(4)]


def _patches(batch):
    mask = torch.rand(batch, 3, 2) < 0.6
    mask[0], mask[1] = False, True
    count = int(mask.sum())
    return torch.randn(count, WIDTH), _trainable(count, WIDTH), mask


def _scaled_pairs(batch):
    return *_pairs(batch), torch.tensor(1.5).requires_grad_()


@dataclasses.dataclass(frozen=True)
class Case:
    peer: str  # the other library's module, which has the class that ours replaces
    name: str
    arguments: Callable  # batch size -> the arguments of a call
    options: dict = dataclasses.field(default_factory=dict)

    def ours(self, seed=0, **options):
        return self._build(tilefuse.nn, seed, options)

    def theirs(self, seed=0, **options):
        return self._build(pytest.importorskip(self.peer), seed, options)

    def step(self, batch, device="cpu", dtype=torch.float32):
        """The arguments of a step, which depend on the batch size alone."""
        torch.manual_seed(batch)

        def moved(x):
            cast = x.detach().to(device, dtype if x.is_floating_point() else x.dtype)
            return cast.requires_grad_(x.requires_grad)

        return tree_map_only(torch.Tensor, moved, self.arguments(batch))

    def _build(self, package, seed, options):
        torch.manual_seed(seed)
        return getattr(package, self.name)(**self.options | options)


_DINO = {"output_dim": WIDTH, "warmup_teacher_temp": 0.2, "teacher_temp": 0.5, "student_temp": 0.7}
_IBOT = {"output_dim": WIDTH, "teacher_temp": 0.5, "student_temp": 0.7, "center_momentum": 0.6}
CASES = {
    "simclr": Case("lightly.loss", "NTXentLoss", _pairs),
    "moco": Case("lightly.loss", "NTXentLoss", _pairs, {"memory_bank_size": (11, WIDTH), "temperature": 0.2}),
    "dino": Case("lightly.loss", "DINOLoss", _views, _DINO),
    "ibot": Case("lightly.loss", "IBOTPatchLoss", _patches, _IBOT),
    "koleo": Case("lightly.loss", "KoLeoLoss", lambda batch: _pairs(batch)[:1]),
    "koleo-p3": Case("lightly.loss", "KoLeoLoss", lambda batch: _pairs(batch)[:1], {"p": 3, "eps": 1e-3}),
    "in-batch": Case("info_nce", "InfoNCE", _pairs),
    "unpaired": Case("info_nce", "InfoNCE", lambda batch: (*_pairs(batch), _trainable(7, WIDTH))),
    "paired": Case(
        "info_nce",
        "InfoNCE",
        lambda batch: (*_pairs(batch), _trainable(batch, 3, WIDTH)),
        {"negative_mode": "paired"},
    ),
    "clip": Case("open_clip.loss", "ClipLoss", _scaled_pairs),
    "siglip": Case("open_clip.loss", "SigLipLoss", lambda batch: (*_scaled_pairs(batch), _trainable())),
    "supcon": Case(
        "pytorch_metric_learning.losses",
        "SupConLoss",
        lambda batch: (_trainable(batch, WIDTH), torch.arange(batch) % 3),
    ),
    "vicreg": Case("lightly.loss", "VICRegLoss", _pairs),
    "barlow-twins": Case("lightly.loss", "BarlowTwinsLoss", _pairs),
}


def each_case(*names):
    names = names or tuple(CASES)
    return pytest.mark.parametrize("case", [CASES[name] for name in names], ids=names)


def results(module, arguments, **keywords):
    """The loss, and the gradients of the arguments that take one."""
    loss = module(*arguments, **keywords)
    leaves = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor) and x.requires_grad]
    return loss.detach(), torch.autograd.grad(loss.sum(), leaves)


def state(module):
    """A copy of the buffers that hold anything, saved or not."""
    buffers = dict(module.named_buffers())
    if any(x.numel() == 0 for x in buffers.values()):  # a bank that is switched off
        return {}
    return {name: x.clone() for name, x in buffers.items()}


def assert_near(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2e-5, atol=2e-5)
