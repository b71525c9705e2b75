import copy

import pytest
import torch
from timm.models.vision_transformer import Block
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from tilefuse.encoders.drop_path import DropPathBlock, kept_count, skip_dropped_samples


def blocks(rate=0.4):
    """timm's block, and ours with the same weights."""
    torch.manual_seed(0)
    plain = Block(8, 2, init_values=0.5, drop_path=rate)
    ours = copy.deepcopy(plain)
    skip_dropped_samples(ours)
    assert type(ours) is DropPathBlock
    return plain, ours


def results(block, x, forward=None):
    torch.manual_seed(1)
    output = (forward or block)(x.requires_grad_())
    return output, torch.autograd.grad(output.square().sum(), [x, *block.parameters()])


class FixedMask(nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.mask = mask

    def forward(self, x):
        return x * self.mask[:, None, None]


def test_it_equals_timms_block_on_the_same_kept_samples():
    (plain, ours), x = blocks(), torch.randn(10, 3, 8)
    torch.manual_seed(1)
    masks = [(torch.rand(10).argsort().argsort() < 6) / 0.6 for _ in range(2)]
    plain.drop_path1, plain.drop_path2 = map(FixedMask, masks)
    torch.testing.assert_close(results(ours, x), results(plain, x))


@pytest.mark.parametrize("batch", [2, 8], ids=["timm's mask", "5 of 8, which is not 0.6"])
@torch.no_grad()
def test_each_samples_mean_is_its_output_with_no_drop_path(batch):
    (plain, ours), x = blocks(), torch.randn(batch, 1, 8)
    for block in (plain, ours):  # both branches become constants, of 1 and 2
        for layer, value in ((block.attn.proj, 2.0), (block.mlp.fc2, 4.0)):
            layer.weight.zero_(), layer.bias.fill_(value)
    added = torch.stack([ours(x) - x for _ in range(1000)])
    torch.testing.assert_close(added.mean(0), plain.eval()(x) - x, rtol=0, atol=0.2)  # 3.5 standard errors
    if batch == 8:  # and the mean over the batch is exact in every draw
        torch.testing.assert_close(added.mean(1), torch.full((1000, 1, 8), 3.0))


def test_it_computes_only_the_kept_samples():
    flops = []
    for block in blocks():
        with FlopCounterMode(display=False) as counter:
            block(torch.randn(10, 3, 8)).sum().backward()
        flops.append(counter.get_total_flops())
    assert flops[1] == pytest.approx(0.6 * flops[0])


@pytest.mark.parametrize(
    ("batch", "rate", "count"),
    [
        (8, 0.4, 5),
        (32, 0.4, 19),
        (512, 0.01, 507),
        (8, 0.05, None),
        (4, 0.4, None),
        (8, 0, None),
        (8, 1, None),
    ],
)
def test_the_count_keeps_close_to_the_rate(batch, rate, count):
    assert kept_count(batch, rate) == count


@pytest.mark.parametrize("case", ["eval", "small batch", "attention mask"])
def test_otherwise_it_is_timms_block(case):
    x = torch.randn(3 if case == "small batch" else 10, 3, 8)
    options = {"attn_mask": torch.randn(10, 1, 3, 3)} if case == "attention mask" else {}
    plain, ours = (
        results(block.train(case != "eval"), x, lambda x, block=block: block(x, **options))
        for block in blocks()
    )
    torch.testing.assert_close(ours, plain, rtol=0, atol=0)


def test_checkpointing_keeps_the_same_samples():
    (_, ours), x = blocks(), torch.randn(10, 3, 8)
    checkpointed = results(ours, x, lambda x: checkpoint(ours, x, use_reentrant=False))
    torch.testing.assert_close(checkpointed, results(ours, x))


def test_it_compiles_into_one_graph_at_any_batch_size():
    _, ours = blocks()
    compiled = torch.compile(ours.forward, fullgraph=True, backend="eager")
    for x in (torch.randn(10, 3, 8), torch.randn(32, 2, 8)):  # the second makes the sizes symbolic
        torch.testing.assert_close(results(ours, x, compiled), results(ours, x))
    torch.compiler.reset()


def test_autocast_leaves_the_residual_stream_in_float32():
    block = Block(8, 2, drop_path=0.4)
    skip_dropped_samples(block)
    with torch.autocast("cpu"):
        assert block(torch.randn(10, 3, 8)).dtype == torch.float32
