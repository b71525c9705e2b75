import json

import pytest
import timm
import torch
import transformers

from tests.support.sources import TRANSFORMERS, small_resnet, transformers_folder
from tilefuse.data import open_data
from tilefuse.encoders import create_encoder, load_encoder, save_encoder
from tilefuse.encoders.batch_norm import calibrate_batch_norm
from tilefuse.encoders.creation import output_width
from tilefuse.encoders.folders import is_timm_model
from tilefuse.encoders.pretrained import encoder_name, trainable_encoder, training_name
from tilefuse.encoders.tokens import image_and_patch_features
from tilefuse.training.blocks import repeated_blocks
from tilefuse.views import center_view

IMAGES = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))
CONVERTED = ("vit", "vit_mae", "dinov2", "dinov2_with_registers", "resnet")


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("kind", TRANSFORMERS)
def test_a_transformers_model_trains_and_exports_with_its_features_unchanged(kind, tmp_path):
    model = transformers_folder(tmp_path / "source", kind)
    loaded = load_encoder(tmp_path / "source")
    expected = loaded(IMAGES)
    assert_same(load_encoder(model)(IMAGES), expected)

    encoder = trainable_encoder(tmp_path / "source", 16)
    assert is_timm_model(encoder) == (kind in CONVERTED)
    assert training_name(loaded) == encoder_name(encoder)
    assert_same(encoder.eval()(IMAGES), expected)
    encoder(IMAGES).square().sum().backward()
    assert all(x.grad is not None for x in encoder.parameters() if x.requires_grad)

    save_encoder(encoder, tmp_path / "export")
    exported = load_encoder(tmp_path / "export")
    assert_same(exported(IMAGES), expected)
    assert (tuple(exported.pretrained_cfg["mean"]), exported.pretrained_cfg["input_size"][-1]) == (
        (0.5,) * 3,
        16,
    )
    options = {"interpolate_pos_encoding": True} if kind == "clip_vision_model" else {}
    automatic = transformers.AutoModel.from_pretrained(tmp_path / "export")
    assert_same(automatic(IMAGES, **options).pooler_output, expected)


def test_the_features_are_the_class_token_and_never_a_pooler_that_may_be_untrained(tmp_path):
    model = transformers_folder(tmp_path, "vit", image_size=16)
    assert_same(load_encoder(tmp_path)(IMAGES), model(IMAGES).last_hidden_state[:, 0])


def test_a_model_with_no_class_token_gives_its_mean_token_and_its_processor_is_followed(tmp_path):
    model = transformers.IJepaModel(
        transformers.IJepaConfig(**TRANSFORMERS["vit"] | {"image_size": 16})
    ).eval()
    model.save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text('{"do_flip_channel_order": true}')
    encoder = load_encoder(tmp_path)
    assert_same(encoder(IMAGES), model(IMAGES.flip(1)).last_hidden_state.mean(1))
    assert (encoder.pretrained_cfg["std"], len(repeated_blocks(encoder))) == ((1, 1, 1), 2)


@pytest.mark.parametrize("options", [{"use_swiglu_ffn": True}, {"hidden_act": "silu"}])
def test_a_variant_that_timm_would_compute_differently_stays_a_transformers_model(options, tmp_path):
    transformers_folder(tmp_path, **options)
    assert not is_timm_model(trainable_encoder(tmp_path, 16))


@pytest.mark.parametrize("name", ["resnet_32px", "vit_32px", "test_convnext", "mobilenetv3_small_050"])
def test_an_export_loads_in_timm_and_in_transformers(name, tmp_path):
    encoder = create_encoder(name, 32).eval()
    images = torch.randn(2, 3, 32, 32)
    save_encoder(encoder, tmp_path)
    assert encoder(images).shape == (2, output_width(encoder))
    assert_same(timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()(images), encoder(images))
    assert_same(transformers.AutoModel.from_pretrained(tmp_path)(images).pooler_output, encoder(images))


def test_a_classifier_loses_its_head_and_a_fixed_size_vit_gets_the_runs_size():
    source = timm.create_model("test_vit", num_classes=5, img_size=32)
    encoder = trainable_encoder(source, 48)
    assert (source.num_classes, encoder.num_classes) == (5, 0)
    assert torch.equal(encoder.blocks[0].attn.qkv.weight, source.blocks[0].attn.qkv.weight)
    assert image_and_patch_features(encoder, torch.zeros(1, 3, 48, 48))[1].shape == (1, 64, 3, 3)


def test_remote_code_is_not_run_for_a_known_model_type_either(tmp_path):
    transformers_folder(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "own.py").write_text("raise SystemExit")
    (tmp_path / "config.json").write_text(json.dumps(config | {"auto_map": {"AutoModel": "own.Model"}}))
    assert load_encoder(tmp_path)(IMAGES).shape == (2, 16)


def test_calibration_gives_the_first_norm_the_moments_of_all_images_and_changes_no_weight():
    encoder, pixels = (
        small_resnet().eval(),
        torch.rand(300, 3, 16, 16) * torch.linspace(0, 1, 300).view(-1, 1, 1, 1),
    )
    pixels = (255 * pixels).byte()
    weights = [x.clone() for x in encoder.parameters()]
    calibrate_batch_norm(encoder, open_data(pixels).train)
    variance, mean = torch.var_mean(encoder.conv1[0](center_view(pixels, None, 16)), (0, 2, 3), correction=0)
    assert_same((encoder.conv1[1].running_mean, encoder.conv1[1].running_var), (mean, variance))
    assert all(map(torch.equal, weights, encoder.parameters()))
