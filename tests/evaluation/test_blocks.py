import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tilefuse.encoders import create_encoder
from tilefuse.evaluation import evaluate, finetune, layers, linear
from tilefuse.evaluation.blocks import find_blocks


@pytest.fixture(autouse=True)
def small_searches(monkeypatch):
    monkeypatch.setattr(linear, "PENALTIES", (1.0, 0.01))
    monkeypatch.setattr(linear.Linear, "min_validation_size", 1)
    monkeypatch.setattr(layers, "FEATURES", 32)


def convnet():
    torch.manual_seed(0)
    return create_encoder("resnet_32px", 8, stem_width=4, channels=(8, 16, 32, 32))


def vit():
    torch.manual_seed(0)
    return create_encoder("vit_32px", 8, embed_dim=8, depth=2)


def owners(block):
    return {".".join(x.split(".")[: 2 if x.startswith("blocks") else 1]) for x in block.parameters}


def test_blocks_own_the_parameters_behind_their_maps_and_empty_stages_are_skipped():
    blocks = find_blocks(convnet(), 32)
    assert [(x.name, x.index, x.stride) for x in blocks] == [
        ("act1", 0, 2),
        ("layer2", 2, 8),
        ("layer3", 3, 16),
    ]
    assert [owners(x) for x in blocks] == [{"conv1", "bn1"}, {"layer2"}, {"layer3"}]
    assert set(blocks[0].norms) == {"conv1.1", "conv1.4", "bn1"}
    first, second = map(owners, find_blocks(vit().requires_grad_(False), 8))
    assert (first, second) == ({"cls_token", "pos_embed", "patch_embed", "blocks.0"}, {"blocks.1"})


def test_pooled_maps_have_similar_widths(monkeypatch):
    monkeypatch.undo()
    blocks = find_blocks(create_encoder("resnet10t", 64), 64)
    assert [layers.pooled_width(x) for x in blocks] == [
        64 * 6**2,
        64 * 6**2,
        128 * 4**2,
        256 * 3**2,
        512 * 2**2,
    ]


class Output(nn.Module):
    """The pooled output of one layer of an encoder, captured by a hook."""

    def __init__(self, encoder, name, grid):
        super().__init__()
        self.encoder, self.name, self.grid, self.pretrained_cfg = encoder, name, grid, encoder.pretrained_cfg

    def forward(self, images):
        seen = []
        with self.encoder.get_submodule(self.name).register_forward_hook(lambda *x: seen.append(x[2])):
            self.encoder(images)
        maps = seen[0] if seen[0].ndim == 4 else seen[0][:, 1:].mT.unflatten(2, (2, 2))
        return F.adaptive_avg_pool2d(maps, self.grid).flatten(1)


@pytest.mark.parametrize("make", [convnet, vit])
def test_each_layers_score_equals_a_linear_probe_on_its_map(make, data, monkeypatch):
    encoder, options = make(), {"fraction": [0.2, 1], "untrained": False, "device": "cpu"}
    result = evaluate(encoder, data(), "layers", **options)
    assert [x["block"] for x in result["layers"]] == list(range(1, 1 + len(find_blocks(encoder, 8))))
    for index, layer in enumerate(result["layers"]):
        alone = evaluate(Output(encoder, layer["name"], layer["grid"]), data(), "linear", **options)
        for point, expected in zip(result["curve"], alone["curve"], strict=True):
            assert (point["layers"][index]["top1"], point["layers"][index]["settings"]) == (
                expected["top1"],
                expected["settings"],
            )
    assert result["top1"] == result["layers"][-1]["top1"] > 2 * 100 / 6  # twice chance, from random weights
    monkeypatch.setattr(layers, "_MAX_VALUES", 1)
    assert evaluate(encoder, data(), "layers", **options) == result


@pytest.mark.parametrize(
    ("make", "count", "moving"), [(convnet, 2, ("layer3",)), (vit, 1, ("blocks.1", "norm"))]
)
def test_freezing_keeps_weights_and_statistics_except_in_the_baseline(make, count, moving, data, monkeypatch):
    trained, train = [], finetune.Finetune._train
    monkeypatch.setattr(finetune.Finetune, "tune", lambda self, splits: self.default)
    monkeypatch.setattr(finetune.Finetune, "_train", lambda *x: trained.append(train(*x)) or trained[-1])
    encoder = make()
    before = copy.deepcopy(encoder.state_dict())
    result = evaluate(encoder, data(), "finetune", freeze=count, epochs=2, untrained=encoder, device="cpu")
    assert result["freeze"] == count
    assert "from scratch, with nothing frozen" in result["notes"][-1]
    ours, scratch = (
        {x for x, now in m.encoder.state_dict().items() if not now.equal(before[x])} for m in trained
    )
    assert ours == {name for name in before if name.startswith(moving)}
    assert scratch == set(before)
    maps = trained[0].encoder.forward_intermediates(torch.zeros(2, 3, 8, 8), intermediates_only=True)
    graphs = [maps[block.index].requires_grad for block in find_blocks(encoder, 8)]
    assert graphs == [False] * count + [True]  # so the backward pass stops there


def test_invalid_block_options_are_refused(encoder, data):
    with pytest.raises(ValueError, match="freeze is 4, but the encoder has 3 blocks: act1, layer2, layer3"):
        evaluate(convnet(), data(), "finetune", freeze=4)
    with pytest.raises(ValueError, match="only finetune takes freeze"):
        evaluate(convnet(), data(), "layers", freeze=1)
    with pytest.raises(ValueError, match="must have 3 blocks"):
        evaluate(convnet(), data(), "layers", untrained=vit())
    with pytest.raises(ValueError, match=r"\(Sequential\) has no forward_intermediates"):
        evaluate(encoder, data(), "layers")
