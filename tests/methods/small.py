"""Each method at a size that takes milliseconds a step."""

from unittest import mock

import torch

from tilefuse.encoders import creation
from tilefuse.methods import VideoColor, settings_for
from tilefuse.training import Recipe
from tilefuse.training.step import TrainStep

_VIT = {"embed_dim": 16, "depth": 1, "num_heads": 2, "mlp_ratio": 1}
ENCODERS = {
    "resnet": ("resnet10t", {"layers": (1, 1, 0, 0), "channels": (8, 16, 16, 16), "stem_width": 4}),
    "vit": ("vit_tiny_patch16_224", _VIT | {"patch_size": 4}),
    "deep vit": ("vit_tiny_patch16_224", _VIT | {"patch_size": 4, "depth": 2}),
    "hybrid": ("vit_tiny_r_s16_p8_224", _VIT | {"patch_size": 1}),
}
_HEAD = {"local_size": 8, "local_crops": 2, "prototypes": 24, "hidden_width": 12, "projection_width": 8}
OPTIONS = {
    "simclr": {"encoder": "resnet", "projection_width": 8},
    "moco": {"encoder": "resnet", "projection_width": 8, "queue_size": 20, "batch_norm_groups": 2},
    "mae": {"encoder": "vit", "decoder_width": 8, "decoder_depth": 1},
    "dino": {"encoder": "resnet", "freeze_prototypes": 0.3, **_HEAD},
    "dinov2": {"encoder": "vit", "freeze_prototypes": 0.3, **_HEAD},
    "distill": {"encoder": "resnet", "teacher_size": 8, "precompute": False},
    "video-color": {"encoder": "resnet", "embedding_width": 8, "bins": 4, "temperature": 0.5},
    "context": {"encoder": "resnet", "patch_size": 6, "gap": 2, "hidden_width": 8},
    "jigsaw": {"encoder": "resnet", "tile_size": 4, "permutations": 6, "tile_width": 4, "hidden_width": 8},
    "rotation": {"encoder": "resnet", "hidden_width": 8},
    "colorization": {"encoder": "resnet", "output_size": 4, "decoder_width": 8},
    "split-brain": {"encoder": "resnet", "output_size": 4, "decoder_width": 8},
    "inpainting": {"encoder": "resnet", "patch_size": 4, "decoder_width": 8, "discriminator_width": 4},
}


def offline(name):
    """The settings that keep a method from downloading anything."""
    if name != "distill":
        return {}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return {
            "teacher": torch.nn.Sequential(
                torch.nn.AdaptiveAvgPool2d(2), torch.nn.Flatten(), torch.nn.Linear(12, 6)
            )
        }


def build(name, seed=0, **options):
    options = {"image_size": 16, "batch_size": 8} | OPTIONS[name] | offline(name) | options
    settings = settings_for(name, "tiny", **options)
    torch.manual_seed(seed)
    with mock.patch.dict(creation.SMALL, ENCODERS):
        return settings.build()


def batch(seed=0, count=8):
    """Blocks of colour, in which crops of one image have something in common."""
    coarse = torch.randint(256, (count, 3, 2, 2), generator=torch.Generator().manual_seed(seed))
    return coarse.repeat_interleave(8, 2).repeat_interleave(8, 3).byte(), torch.full((count, 2), 16)


def samples_for(method, seed=0):
    """A `batch` as this method's data gives it."""
    pixels, sizes = batch(seed)
    if isinstance(method, VideoColor):
        pixels = torch.cat([pixels, pixels.roll(8, -1)], dim=1)
    return pixels, sizes


def losses(method, steps, device="cpu", **options):
    """Takes these steps of a run of five, with an optimizer that has no state."""
    recipe = Recipe(5, 0.01, optimizer="sgd", momentum=0.0, warmup=0.0)
    train_step, found = TrainStep(method.to(device), recipe, **options), []
    for step in steps:
        samples = tuple(x.to(device) for x in samples_for(method, step))
        train_step.begin(step, step / recipe.steps)
        found.append(train_step.backward(samples, torch.Generator().manual_seed(step)).item())
        train_step.update()
    return found


def gradients(method):
    return {name: x.grad.clone() for name, x in method.named_parameters() if x.requires_grad}
