"""The `paper` presets against the authors' code, and the settings of the papers' ablations."""

import dataclasses
import math

import pytest
import torch
from torch import nn

import tilefuse
from tests.methods import small
from tilefuse.methods import METHODS, settings_for
from tilefuse.methods.rectangle_masks import rectangle_masks
from tilefuse.training import Recipe
from tilefuse.training.optimizer import create_optimizer

# method -> source -> the values that it gives. docs/methods.md lists the departures.
AUTHORS = {
    "simclr": {
        "the paper, for its ImageNet result": {
            "encoder": "resnet50",
            "batch_size": 4096,
            "epochs": 1000,
            "warmup": 10 / 1000,
            "optimizer": "lars",
            "learning_rate": 0.3 * 4096 / 256,
            "weight_decay": 1e-6,
            "temperature": 0.1,
            "projection_width": 128,
        },
        "google-research/simclr, tf2/": {
            "head_batch_norm": True,
            "interpolation": "bicubic",
            "sum_directions": True,
            "color": 1.0,
            "blur": 0.5,
            "crop_scale": (0.08, 1.0),
            "weight_decay_on": "matrices",
        },
    },
    "moco": {
        "facebookresearch/moco, main_moco.py with v2's flags": {
            "encoder": "resnet50",
            "batch_size": 256,
            "optimizer": "sgd",
            "learning_rate": 0.03,
            "momentum": 0.9,
            "weight_decay": 1e-4,
            "weight_decay_on": "all",
            "zero_init_last": False,
            "lr_schedule": "cosine",
            "warmup": 0.0,
            "head": "mlp",
            "augmentation": "v2",
            "crop_scale": (0.2, 1.0),
            "temperature": 0.2,
            "queue_size": 65536,
            "key_momentum": 0.999,
            "projection_width": 128,
        },
    },
    "mae": {
        "facebookresearch/mae, PRETRAIN.md and main_pretrain.py": {
            "encoder": "vit_large_patch16_224",
            "batch_size": 4096,
            "epochs": 800,
            "warmup": 40 / 800,
            "learning_rate": 1.5e-4 * 4096 / 256,
            "betas": (0.9, 0.95),
            "weight_decay": 0.05,
            "weight_decay_on": "embeddings",
            "mask_ratio": 0.75,
            "norm_pix": True,
            "crop_scale": (0.2, 1.0),
        },
        "models_mae.py": {
            "decoder_width": 512,
            "decoder_depth": 8,
            "decoder_heads": 16,
            "xavier_init": True,
            "encoder_mask_tokens": False,
        },
    },
    "dino": {
        "facebookresearch/dino, main_dino.py": {
            "crop_scale": (0.4, 1.0),
            "local_scale": (0.05, 0.4),
            "local_crops": 8,
            "local_size": 96,
            "prototypes": 65536,
            "learning_rate": 5e-4 * 1024 / 256,
            "final_learning_rate": 1e-6,
            "weight_decay": 0.04,
            "final_weight_decay": 0.4,
            "max_gradient_norm": 3.0,
            "drop_path": 0.1,
            "teacher_momentum": 0.996,
            "center_momentum": 0.9,
        },
        "its README, for 300 epochs": {
            "epochs": 300,
            "final_teacher_temperature": 0.07,
            "temperature_warmup": 30 / 300,
        },
        "utils.py": {"weight_decay_on": "embeddings"},
    },
    "dinov2": {
        "facebookresearch/dinov2, ssl_default_config.yaml": {
            "drop_path_uniform": True,
            "patch_embed_lr_scale": 0.2,
            "ibot_projection_width": 256,
            "hidden_width": 2048,
            "crop_scale": (0.32, 1.0),
            "local_scale": (0.05, 0.32),
            "local_crops": 8,
            "mask_ratios": (0.1, 0.5),
            "koleo_weight": 0.1,
            "weight_decay": 0.04,
            "max_gradient_norm": 3.0,
            "temperature_warmup": 30 / 500,
            "freeze_prototypes": 1 / 500,
        },
        "vitl14.yaml": {
            "projection_width": 384,
            "prototypes": 131072,
            "drop_path": 0.4,
            "layer_decay": 1.0,
            "teacher_momentum": 0.994,
            "final_weight_decay": 0.2,
            "warmup": 80 / 500,
            "local_size": 98,
            "learning_rate": round(2e-4 * math.sqrt(3072 / 1024), 5),
        },
        "koleo_loss.py, masking.py and param_groups.py": {
            "koleo_across_ranks": False,
            "mask_pattern": "rectangles",
            "weight_decay_on": "embeddings",
        },
    },
    "video-color": {
        "the paper": {
            "batch_size": 32,
            "image_size": 256,
            "references": 3,
            "bins": 16,
            "embedding_width": 64,
            "learning_rate": 1e-3,
        }
    },
    "context": {
        "cdoersch/deepcontext, train.py and its solver": {
            "patch_size": 96,
            "gap": 48,
            "jitter": 7,
            "weight_decay": 0.0,
            "lr_schedule": "constant",
            "hidden_width": 4096,
        }
    },
    "jigsaw": {
        "MehdiNoroozi/JigsawPuzzleSolver, solver_cfn_jps.prototxt": {
            "learning_rate": 0.01,
            "momentum": 0.9,
            "weight_decay": 5e-4,
            "lr_schedule": "step",
            "lr_steps": (100 / 350, 100 / 350),
            "lr_gamma": 0.1,
        },
        "the paper": {
            "image_size": 225,
            "tile_size": 64,
            "batch_size": 256,
            "epochs": round(350_000 * 256 / 1_281_167),
        },
    },
    "rotation": {
        "gidariss/FeatureLearningRotNet, ImageNet_RotNet_AlexNet.py": {
            "batch_size": 192,
            "epochs": 50,
            "learning_rate": 0.01,
            "nesterov": True,
            "weight_decay": 5e-4,
            "weight_decay_on": "all",
            "lr_schedule": "step",
            "lr_steps": (15 / 50, 15 / 50),
            "lr_gamma": 0.1,
            "hidden_width": 4096,
        },
    },
    "colorization": {
        "richzhang/colorization, solver.prototxt": {
            "learning_rate": 3.16e-5,
            "betas": (0.9, 0.99),
            "weight_decay": 1e-3,
            "lr_schedule": "step",
            "lr_steps": (215 / 500, 215 / 500),
            "lr_gamma": 0.316,
            "epochs": round(500_000 * 40 / 1_281_167),
        },
        "colorization_train_val_v2.prototxt": {"batch_size": 40, "image_size": 176, "output_size": 44},
    },
    "split-brain": {"the paper": {"image_size": 180, "output_size": 12, "loss": "classification"}},
    "inpainting": {
        "pathak22/context-encoder, train.lua": {
            "image_size": 128,
            "batch_size": 64,
            "learning_rate": 2e-3,
            "discriminator_rate": 0.1,
            "betas": (0.5, 0.999),
            "lr_schedule": "constant",
            "reconstruction_weight": 0.999,
            "mask_pattern": "center",
            "mask_ratio": 0.25,
        },
    },
}


@pytest.mark.parametrize("name", [name for name in METHODS if "paper" in METHODS[name]])
def test_a_paper_preset_has_the_authors_values(name):
    values = dataclasses.asdict(settings_for(name, "paper"))
    for source, expected in AUTHORS[name].items():
        for key, value in expected.items():
            assert values[key] == pytest.approx(value), f"{key}, from {source}"


def groups_of(method, **options):
    """Each parameter's weight decay and its factor on the learning rate."""
    optimizer = create_optimizer(method, Recipe(10, 1.0, **options))
    found = {
        x: (group["weight_decay"], group["encoder_scale"] or 1)
        for group in optimizer.param_groups
        for x in group["params"]
    }
    return {name: found[x] for name, x in method.named_parameters() if x.requires_grad}


def test_what_decays_and_the_patch_embeddings_rate():
    method = small.build("dinov2")
    decayed = {
        x: {name for name, (decay, _) in groups_of(method, weight_decay_on=x).items() if decay}
        for x in ("matrices", "embeddings", "all")
    }
    assert decayed["embeddings"] - decayed["matrices"] == {
        "mask_token",
        "encoder.cls_token",
        "encoder.pos_embed",
    }
    assert decayed["all"] == groups_of(method).keys()
    scaled = {
        name: scale for name, (_, scale) in groups_of(method, patch_embed_lr_scale=0.2).items() if scale != 1
    }
    assert scaled == {"encoder.patch_embed.proj.weight": 0.2, "encoder.patch_embed.proj.bias": 0.2}


def test_step_and_constant_schedules():
    recipe = Recipe(200, 1.0, warmup=0, lr_schedule="step")  # MoCo v1 drops at epochs 120 and 160
    assert [recipe.learning_rate_at(x) for x in (0, 119, 120, 159, 160, 199)] == pytest.approx(
        [1, 1, 0.1, 0.1, 0.01, 0.01]
    )
    assert [Recipe(4, 1.0, warmup=0.5, lr_schedule="constant").learning_rate_at(x) for x in range(4)] == [
        0.5,
        1,
        1,
        1,
    ]
    assert create_optimizer(nn.Linear(1, 1), Recipe(1, 1.0, optimizer="sgd", nesterov=True)).defaults[
        "nesterov"
    ]


def test_simclrs_head_and_loss():
    method = small.build("simclr", head_batch_norm=True, sum_directions=True, interpolation="bicubic")
    assert (method.head[-2].bias, method.augment.interpolation) == (None, "bicubic")
    small.losses(method, range(2))
    projections = method(*method.views(small.batch(), torch.Generator()), project_only=True)
    assert projections.mean(0).abs().max() < 1e-5
    assert method.contrast(projections) == 2 * tilefuse.nt_xent(*projections.chunk(2), temperature=0.3)


def test_simclrs_cutout_and_edges():
    plain, cut, edges = (
        small.build("simclr", **x).views(small.batch(), torch.Generator())[0]
        for x in ({}, {"cutout": 1}, {"sobel": 1})
    )
    holes = (cut == 0).all(1, keepdim=True)
    assert all(16 <= count <= 64 for count in holes.flatten(1).sum(1))
    assert torch.equal(cut, plain * ~holes)
    kernel = torch.tensor([[1.0, 0, -1], [2, 0, -2], [1, 0, -1]]) / 4
    slopes = nn.functional.conv2d(plain.flatten(0, 1)[:, None], torch.stack([kernel, kernel.T])[:, None])
    torch.testing.assert_close(edges[..., 1:-1, 1:-1].flatten(0, 1), slopes.norm(dim=1))


def test_moco_v1_and_its_initial_gains():
    method = small.build("moco", head="linear", augmentation="v1", blur=0.5, zero_init_last=False)
    assert [type(x) for x in method.head] == [nn.Linear]
    assert (method.augment.jitter, method.augment.hue, method.augment.blur) == (1, 0.4, 0)
    for encoder, least in ((method.encoder, 1), (small.build("moco").encoder, 0)):
        assert min(x.weight.min() for x in encoder.modules() if isinstance(x, nn.BatchNorm2d)) == least
    assert all(map(math.isfinite, small.losses(method, range(2))))


def test_maes_initial_weights():
    method = small.build("mae", xavier_init=True, decoder_width=64)
    for layer in (method.to_decoder, method.decoder[0].mlp.fc1, method.to_pixels):
        assert layer.weight.std().item() == pytest.approx(math.sqrt(2 / sum(layer.weight.shape)), rel=0.1)
        assert not layer.bias.any()
    assert 0.01 < method.encoder.cls_token.std() < 0.03


def test_an_encoder_with_mask_tokens_sees_every_position_and_no_masked_pixel():
    method = small.build("mae", encoder_mask_tokens=True)
    images, keep, mask = method.views(small.batch(), torch.Generator())
    hidden = mask.view(-1, 1, 4, 4).repeat_interleave(4, 2).repeat_interleave(4, 3)
    assert method.encode(images, keep).shape[1] == 1 + 16
    assert torch.equal(method.predict(images, keep), method.predict(images.masked_fill(hidden, 9), keep))
    small.losses(method, range(1))
    assert all(x.any() for name, x in small.gradients(method).items() if "token" in name or "weight" in name)


def test_dinov2s_heads_masks_and_koleo():
    method = small.build(
        "dinov2",
        projection_width=12,
        ibot_projection_width=6,
        mask_pattern="rectangles",
        koleo_across_ranks=False,
    )
    assert [head.weight.shape[1] for head in method.heads] == [12, 6]
    mask, *crops = method.views(small.batch(), torch.Generator())
    assert sorted(mask.flatten(1).sum(1).tolist()) == sorted(method._block_sizes(16))
    assert method(mask, *crops, from_views=True) == method(mask, *crops)


def test_masks_of_several_rectangles():
    from scipy import ndimage

    sizes = torch.linspace(26, 128, 200).long()
    masks = rectangle_masks(sizes, (16, 16), torch.Generator().manual_seed(0))
    assert torch.equal(masks.sum((1, 2)), sizes)
    regions = torch.tensor([ndimage.label(mask)[1] for mask in masks.numpy()])
    assert 2 < regions.float().mean() < 6  # scattered patches would make about 30
    assert 0.8 < masks[:, :8].sum() / masks[:, 8:].sum() < 1.25


@pytest.mark.parametrize(
    ("name", "size", "expected"),
    [
        ("dino", 224, {"local_size": 112}),
        ("context", 64, {"patch_size": 24, "gap": 6, "jitter": 2}),
        ("jigsaw", 72, {"tile_size": 20}),
        ("colorization", 64, {"output_size": 16}),
        ("inpainting", 64, {"patch_size": 8}),
        ("distill", 224, {"teacher_size": 224}),
    ],
)
def test_sizes_that_were_not_given_follow_the_images(name, size, expected):
    assert dataclasses.asdict(settings_for(name, image_size=size)).items() >= expected.items()
    given = {key: x // 2 for key, x in expected.items()}
    assert dataclasses.asdict(settings_for(name, image_size=size, **given)).items() >= given.items()
