"""MAE on digits: the reconstruction error on masked patches."""

from functools import partial

import torch
from sklearn.impute import KNNImputer
from torch import nn

from tilefuse.demo import data
from tilefuse.demo.experiment import Comparison, Context, Outcome
from tilefuse.demo.picture import draw_image_grid
from tilefuse.encoders import create_encoder
from tilefuse.methods import MAE
from tilefuse.pictures.reconstruction import unpatchify
from tilefuse.training import Recipe, shuffled_batches

RECIPE = Recipe(steps=3500, learning_rate=1e-2)
BATCH_SIZE = 32
SIZE, PATCH_SIZE = 8, 2
VIT = {"in_chans": 1, "patch_size": PATCH_SIZE, "embed_dim": 48, "depth": 1, "num_heads": 6}
MASKS_PER_IMAGE = 4
_HIDDEN_COLOR = torch.tensor([0.36, 0.55, 0.86])[:, None, None]


def run(context: Context) -> Outcome:
    training, test = data.digits("training").inputs, data.digits(context.split).inputs
    encoder = create_encoder("vit_32px", SIZE, class_token=False, global_pool="avg", fc_norm=False, **VIT)
    method = MAE(encoder, decoder_width=48, decoder_depth=1, decoder_heads=6, mask_ratio=0.5)
    for embedding in (encoder.pos_embed, method.position):  # on a 4×4 grid, learned beats sin-cos
        nn.init.normal_(embedding.requires_grad_(), std=0.5)
    deviation, mean = torch.std_mean(training)
    context.fit(
        "MAE", method, partial(shuffled_batches, ((training - mean) / deviation,), BATCH_SIZE), RECIPE
    )

    images, keep, mask = method.views((test.repeat(MASKS_PER_IMAGE, 1, 1, 1),), context.generator())
    with torch.no_grad():
        patches = method.predict((images - mean) / deviation, keep) * deviation + mean
    reconstruction = unpatchify(patches, PATCH_SIZE, SIZE).clamp(0, 1)
    hidden = unpatchify(mask[..., None].expand_as(patches), PATCH_SIZE, SIZE)
    with_nans = images.masked_fill(hidden, torch.nan).flatten(1)
    neighbours = KNNImputer(n_neighbors=5).fit(training.flatten(1)).transform(with_nans)

    predictions = {
        "MAE": reconstruction,
        "5 nearest images": torch.as_tensor(neighbours).view_as(images),
        "mean image": training.mean(0),
    }
    errors = {
        name: (prediction - images)[hidden].square().mean().item() for name, prediction in predictions.items()
    }
    comparison = Comparison("Squared error on hidden pixels", errors, "{:.4f}", higher_is_better=False)
    grid = {
        "masked": torch.where(hidden, _HIDDEN_COLOR, images)[:4],
        "rebuilt": torch.where(hidden, reconstruction, images)[:4],
        "mean": torch.where(hidden, training.mean(0), images)[:4],
        "original": images[:4],
    }
    return Outcome(
        "MAE", [comparison], "Digits with half of their patches hidden", partial(draw_image_grid, grid)
    )
