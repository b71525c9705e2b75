"""Small encoders of every kind of source."""

import json

import torch

from tilefuse.encoders import create_encoder

VIT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
VIT |= {"image_size": 32, "patch_size": 4}
TRANSFORMERS = {
    "vit": VIT,
    "vit_mae": VIT,
    "dinov2": VIT,
    "dinov2_with_registers": VIT,
    "resnet": {"embedding_size": 64, "hidden_sizes": [8, 16, 16, 32], "depths": [1, 2, 1, 1]},
    "clip_vision_model": VIT,
    "convnext": {"hidden_sizes": [8, 8], "depths": [1, 1], "num_stages": 2},
}


def small_resnet(size=16):
    return create_encoder("resnet10t", size, layers=(1, 1, 0, 0), channels=(8, 16, 16, 16), stem_width=4)


def transformers_folder(folder, kind="dinov2", **options):
    """Returns the model. It takes 16 pixels, and a mean and std of 0.5."""
    import transformers  # it takes seconds

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **TRANSFORMERS[kind] | options)
    model = transformers.AutoModel.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():  # no two layers may be alike, or a swap would go unseen
            parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    processing = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "size": {"height": 16, "width": 16}}
    (folder / "preprocessor_config.json").write_text(json.dumps(processing))
    return model
