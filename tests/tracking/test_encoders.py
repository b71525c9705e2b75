import json

import pytest
import torch
import transformers

from tests.tracking.clips import texture
from tilefuse.encoders import create_channel_encoder, create_encoder, load_encoder, save_encoder
from tilefuse.evaluation.sources import fresh_copy
from tilefuse.tracking.features import FeatureMaps

CPU, FRAME = torch.device("cpu"), texture((0, 0))  # 96×64
SMALL_RESNET = {"layers": (1, 1, 1, 1), "channels": (8, 8, 8, 8)}
SMALL_VIT = {"hidden_size": 8, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 8}
SMALL_VIT |= {"image_size": 32, "patch_size": 8}


@pytest.mark.parametrize(
    ("create", "layer", "stride"),
    [
        (lambda: create_encoder("resnet18", 64, **SMALL_RESNET), 4, 16),
        (lambda: create_channel_encoder("resnet18", 64, ["l"], output_stride=8, **SMALL_RESNET), 5, 8),
        (
            lambda: create_encoder("resnet_stride8", 32, output_stride=8),
            3,
            8,
        ),  # its empty stages are not blocks
        (lambda: create_encoder("vit_32px", 32, embed_dim=8), 2, 4),
        (lambda: create_encoder("vit_32px", 32, embed_dim=8, dynamic_img_size=False), 2, 4),
    ],
)
def test_our_encoders_take_frames_that_are_not_square(tmp_path, create, layer, stride):
    save_encoder(create(), tmp_path)
    model = load_encoder(tmp_path)
    for encoder in (fresh_copy(model, 0), model):
        maps = FeatureMaps(encoder, FRAME.size, None, 32, CPU)
        assert (maps.layer, maps(FRAME).shape[:2]) == (layer, (32 // stride, 48 // stride))


@pytest.mark.parametrize(
    ("layer", "frame", "size"),
    [(4, (427, 240), (688, 384)), (-3, (427, 240), (424, 240)), (2, (1080, 1920), (240, 428))],
)
def test_the_default_size_follows_the_stride(layer, frame, size):
    assert FeatureMaps(create_encoder("resnet18", 32, **SMALL_RESNET), frame, layer, None, CPU).size == size


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("dinov2", SMALL_VIT),
        ("dinov2_with_registers", SMALL_VIT),
        ("vit", SMALL_VIT),
        ("vit_mae", SMALL_VIT),
        ("clip_vision_model", SMALL_VIT),
        ("resnet", {"embedding_size": 8, "hidden_sizes": [8, 8], "depths": [1, 1]}),
    ],
)
def test_a_transformers_model_keeps_each_patch_in_its_place(tmp_path, capfd, kind, options):
    torch.manual_seed(0)
    transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **options)).save_pretrained(
        tmp_path
    )
    (tmp_path / "preprocessor_config.json").write_text('{"image_mean": [0.5, 0.5, 0.5]}')
    capfd.readouterr()
    model = load_encoder(tmp_path)
    assert capfd.readouterr() == ("", "")
    maps, untrained = (FeatureMaps(x, FRAME.size, None, 64, CPU) for x in (model, fresh_copy(model, 1)))
    marked = FRAME.copy()
    marked.paste("white", (72, 16, 80, 24))
    change = (maps(marked) - maps(FRAME)).norm(dim=-1)
    row, column = divmod(int(change.argmax()), 12)
    assert change.shape == (8, 12)
    assert max(abs(row - 2), abs(column - 9)) <= (kind == "resnet")
    assert maps.mean.flatten().tolist() == [0.5] * 3
    assert not torch.equal(untrained(FRAME), maps(FRAME))


def test_a_transformers_model_with_remote_code_or_missing_weights_is_refused(tmp_path):
    def refusal(**changes):
        (tmp_path / "config.json").write_text(json.dumps(config | changes))
        with pytest.raises(ValueError, match="cannot load the encoder") as error:
            load_encoder(tmp_path)
        return str(error.value)

    transformers.Dinov2Model(transformers.Dinov2Config(**SMALL_VIT)).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "own.py").write_text("raise SystemExit")
    own = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    assert "code of its own" in refusal(model_type="own", auto_map=own)
    assert "lacks weights" in refusal(num_hidden_layers=4, out_features=None, out_indices=None)
