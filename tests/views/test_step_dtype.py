"""Which methods take their views in autocast's dtype."""

import pytest
import torch

from tests.methods.small import OPTIONS, batch, build, losses, samples_for
from tilefuse.encoders.channels import ChannelEncoder
from tilefuse.methods import SimCLR
from tilefuse.training import Recipe
from tilefuse.training.distributed import distributed_context
from tilefuse.views import Tone, View

STRAIGHT_INTO_THE_ENCODER = {"simclr", "moco", "dino", "dinov2", "rotation"}


def views_of(method, dtype):
    method.view_dtype = dtype
    return method.views(samples_for(method), torch.Generator().manual_seed(0))


@pytest.mark.parametrize("name", OPTIONS)
def test_only_views_that_go_straight_into_the_encoder_are_rounded(name):
    exact, views = views_of(build(name), None), views_of(build(name), torch.bfloat16)
    assert not any(x.dtype == torch.bfloat16 for x in exact)
    if name in STRAIGHT_INTO_THE_ENCODER:
        exact = [x.bfloat16() if x.is_floating_point() else x for x in exact]
    torch.testing.assert_close(list(views), list(exact), atol=0, rtol=0)


@pytest.mark.parametrize(
    "method",
    [
        lambda: SimCLR(torch.nn.Flatten(), 4, Tone()),
        lambda: SimCLR(ChannelEncoder(branch="resnet10t"), 4, View(8)),
    ],
    ids=["another augmentation", "an encoder that converts colours"],
)
def test_these_views_stay_float32(method):
    assert views_of(method(), torch.bfloat16)[0].dtype == torch.float32


@pytest.mark.parametrize("name", ["simclr", "moco", "rotation"])
def test_rounding_early_changes_no_loss_under_autocast_and_ends_with_the_step(name):
    def autocast():
        return torch.autocast("cpu", torch.bfloat16)

    method, seen = build(name), set()
    method.encoder.register_forward_pre_hook(lambda _, inputs: seen.add(inputs[0].dtype))
    early = losses(method, range(2), autocast=autocast, view_dtype=torch.bfloat16)
    assert early == losses(build(name), range(2), autocast=autocast)
    assert seen == {torch.bfloat16}
    assert method.views(batch(), torch.Generator())[0].dtype == torch.float32


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_run_rounds_its_views_on_a_gpu_alone(device, precision):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    with distributed_context(device) as distributed:
        train_step = distributed.prepare(build("simclr"), Recipe(1, 0.01), precision)
    assert train_step.view_dtype == (torch.bfloat16 if (device, precision) == ("cuda", "bf16") else None)
