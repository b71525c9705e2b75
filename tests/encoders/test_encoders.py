import dataclasses

import pytest
import safetensors.torch
import torch

from tests.methods import small
from tests.support.process import output_of
from tilefuse.encoders import create_encoder, load_encoder, save_encoder, untrained_twin
from tilefuse.encoders.channels import ChannelEncoder
from tilefuse.encoders.creation import SMALL
from tilefuse.methods import METHODS

PLAIN_TIMM = """
import pathlib, sys
sys.modules["tilefuse"] = None  # importing it now fails
import safetensors.torch, timm, torch

for folder in sorted(pathlib.Path({root!r}).iterdir()):
    model = timm.create_model(f"local-dir:{{folder}}", pretrained=True).eval()
    case = safetensors.torch.load_file(folder / "case")
    torch.testing.assert_close(model(case["images"]), case["features"], rtol=1e-4, atol=1e-4)
    config = timm.data.resolve_model_data_config(model)
    print(folder.name, config["input_size"], config["mean"], config["crop_pct"])
"""


def test_what_each_method_exports_loads_in_plain_timm(tmp_path):
    """Except a ChannelEncoder, which timm knows only after `import tilefuse.encoders`."""
    expected = []
    for name, presets in sorted(METHODS.items()):
        settings = dataclasses.replace(presets["tiny"], **small.offline(name))
        encoder, size = settings.build().trained_encoder(), settings.image_size
        if isinstance(encoder, ChannelEncoder):
            continue
        images = torch.randn(2, 3, size, size)
        encoder(images)  # updates BatchNorm's statistics
        save_encoder(encoder, tmp_path / name)
        case = {"images": images, "features": encoder.eval()(images).contiguous()}
        safetensors.torch.save_file(case, tmp_path / name / "case")
        expected.append(f"{name} (3, {size}, {size}) [0.485, 0.456, 0.406] 1.0")
    assert output_of(PLAIN_TIMM.format(root=str(tmp_path))).splitlines() == expected


@pytest.mark.parametrize("name", [*SMALL, "test_resnet", "test_vit"])
def test_untrained_twin_reproduces_a_loaded_encoders_initial_weights(name, tmp_path):
    torch.manual_seed(7)
    encoder = create_encoder(name, 32)
    save_encoder(encoder, tmp_path / "a run [1]" / "encoder")
    state = torch.get_rng_state()
    loaded = load_encoder(tmp_path / "a run [1]")
    twin, other = untrained_twin(loaded, 7), untrained_twin(loaded, 8)
    assert torch.equal(torch.get_rng_state(), state)
    for model in (loaded, twin):
        torch.testing.assert_close(model.state_dict(), encoder.state_dict(), rtol=0, atol=0)
        assert model(torch.zeros(2, 3, 32, 32)).shape == (2, model.num_features)
        assert tuple(model.pretrained_cfg["input_size"]) == (3, 32, 32)
    assert not all(map(torch.equal, other.parameters(), encoder.parameters()))


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("config.json", None, "holds no encoder"),
        ("config.json", "{", "cannot load the encoder"),
        ("config.json", "[]", "cannot load the encoder"),
        ("config.json", '{"model_type": "bert"}', "cannot load the encoder"),
        ("model.safetensors", None, "cannot load the encoder"),
        ("model.safetensors", "cut short", "cannot load the encoder"),
    ],
)
def test_a_damaged_folder_raises_with_its_path(file, text, message, tmp_path):
    save_encoder(create_encoder("vit_32px", 16, depth=1), tmp_path)
    (tmp_path / file).unlink()
    if text is not None:
        (tmp_path / file).write_text(text)
    with pytest.raises(ValueError, match=message) as error:
        load_encoder(tmp_path)
    assert str(tmp_path) in str(error.value)
