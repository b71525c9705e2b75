import io

import pytest
import torch
from matplotlib import font_manager, get_data_path

from tests.methods import small
from tilefuse.encoders.tokens import attention_maps
from tilefuse.pictures.grid import denormalize
from tilefuse.pictures.neighbours import neighbours_figure
from tilefuse.pictures.patches import principal_components
from tilefuse.pictures.reconstruction import reconstructions
from tilefuse.reference.patches import patchify


def columns(figure):
    """What the figure shows, (N, H, W, ...), by the column's title."""
    found = {}
    for axes in figure.axes:
        if axes.get_title():
            column = found[axes.get_title()] = []
        column.append(torch.tensor(axes.images[0].get_array().data))
    return {title: torch.stack(images) for title, images in found.items()}


def test_mae_at_98_percent_shows_its_one_patch():
    method = small.build("mae", image_size=32)
    (figure,) = method.pictures(small.batch(count=2), torch.Generator(), mask_ratio=0.98).values()
    shown = columns(figure)
    assert list(shown) == ["masked", "rebuilt", "pasted", "original"]
    assert figure.texts[0].get_text().startswith("63 of 64 patches hidden")
    visible = (shown["masked"] != 0.5).any(-1, keepdim=True)
    assert visible.sum((1, 2, 3)).tolist() == [4 * 4] * 2
    assert torch.equal(shown["pasted"], shown["original"].where(visible, shown["rebuilt"]))
    figure.savefig(io.BytesIO())
    with pytest.raises(ValueError, match="mask_ratio must hide some of the 64 patches and keep some"):
        method.pictures(small.batch(), torch.Generator(), mask_ratio=0.99)


@pytest.mark.parametrize("norm_pix", [False, True])
def test_a_perfect_prediction_rebuilds_the_image(norm_pix):
    images = torch.randn(1, 3, 4, 6)
    target = patchify(images, 2)
    if norm_pix:
        target = (target - target.mean(-1, keepdim=True)) / (target.var(-1, keepdim=True) + 1e-6).sqrt()
    figure = reconstructions(images, target, torch.arange(6)[None] > 1, 2, norm_pix)
    torch.testing.assert_close(columns(figure)["rebuilt"], denormalize(images).movedim(1, -1))
    assert ("given" in figure.texts[0].get_text()) == norm_pix


@pytest.mark.filterwarnings("error:Glyph")
def test_a_character_uses_a_fallback_font_or_is_escaped(monkeypatch, caplog):
    fonts = font_manager.fontManager  # of matplotlib's bundled fonts, STIX has の and none has 猫
    monkeypatch.setattr(fonts, "ttflist", [x for x in fonts.ttflist if x.fname.startswith(get_data_path())])
    found = {"trained": (torch.zeros(3, 1, 3, 4, 4), torch.ones(3, 1, dtype=torch.bool))}
    figure = neighbours_figure(torch.zeros(3, 3, 4, 4), ["の", "猫", "é" * 30], found)
    figure.savefig(io.BytesIO())
    assert [x.get_text() for x in figure.axes[0].get_yticklabels()] == ["の", r"\u732b", "é" * 19 + "…"]
    assert "no font has the letter 猫" in caplog.text


def test_attention_is_the_class_tokens_in_the_last_block():
    vit, images = small.build("dino", encoder="deep vit").encoder, torch.randn(2, 3, 16, 16)
    last = vit.blocks[1]
    torch.nn.init.normal_(last.attn.qkv.weight, std=0.5)
    tokens = last.norm1(vit.blocks[0](vit._pos_embed(vit.patch_embed(images))))
    queries, keys, _ = last.attn.qkv(tokens).view(2, 17, 3, 2, 8).unbind(2)
    weights = (torch.einsum("bhd,blhd->bhl", queries[:, 0], keys) / 8**0.5).softmax(-1)
    torch.testing.assert_close(attention_maps(vit, images), weights[..., 1:].view(2, 2, 4, 4))


def test_the_first_component_separates_two_kinds_of_patch():
    left = (torch.arange(4) < 2).float().expand(2, 4, 4)
    features = 5 + left[:, None] * torch.randn(9, 1, 1) + 0.01 * torch.randn(2, 9, 4, 4)
    first = columns(principal_components(torch.zeros(2, 3, 8, 8), features))["first component"]
    assert min((first - left).abs().max(), (first - (1 - left)).abs().max()) < 0.1


@pytest.mark.parametrize(
    ("name", "encoder", "titles"),
    [
        ("dino", "resnet", {}),
        ("dino", "vit", {"attention": ["image", "head 1", "head 2"]}),
        ("dinov2", "hybrid", {"patch_pca": ["image", "first component", "three, as RGB"]}),
    ],
)
def test_pictures_do_not_change_the_method(name, encoder, titles):
    method = small.build(name, encoder=encoder)
    before = {key: x.clone() for key, x in method.state_dict().items()}
    figures = method.pictures(small.batch(count=1), torch.Generator())
    assert {key: list(columns(figure)) for key, figure in figures.items()} == titles
    torch.testing.assert_close(method.state_dict(), before, rtol=0, atol=0)
    assert method.encoder.training


def test_split_brain_on_rgbd_shows_each_input_beside_its_prediction():
    pixels = torch.tensor([255, 255, 255, 51, 102, 204], dtype=torch.uint8).view(1, 6, 1, 1)
    method = small.build("split-brain", channels="rgbd")
    shown = columns(method.pictures((pixels.expand(2, 6, 16, 16),), torch.Generator())["predictions"])
    assert list(shown) == ["RGB", "HHA from RGB", "HHA", "RGB from HHA"]
    torch.testing.assert_close(shown["HHA"], torch.tensor([0.2, 0.4, 0.8]).expand(2, 16, 16, 3))
