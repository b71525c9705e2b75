"""An encoder's cosine similarity between photographs and their edited copies, and between distinct ones.

python -m benchmarks.dedup --data PHOTOS --encoder RUN_OR_NAME
"""

import argparse
import io
from pathlib import Path

import torch.nn.functional as F
from PIL import Image, ImageEnhance, ImageOps
from torch import Tensor, nn

from benchmarks.tables import table
from tilefuse.data import open_data
from tilefuse.data.folders import is_image, list_files
from tilefuse.encoders import load_encoder
from tilefuse.evaluation import features

THRESHOLDS = (0.9, 0.95)


def recompressed(image: Image.Image) -> Image.Image:
    image.save(file := io.BytesIO(), "JPEG", quality=30)
    return Image.open(file).convert("RGB")


EDITS = {
    "20% brighter": lambda x: ImageEnhance.Brightness(x).enhance(1.2),
    "mirrored": ImageOps.mirror,
    "5% cut from each edge": lambda x: ImageOps.crop(x, (x.width // 20, x.height // 20)),
    "JPEG quality 30": recompressed,
    "half the size": lambda x: x.resize((x.width // 2, x.height // 2)),
}


def unit_features(encoder: nn.Module, images: list[Image.Image]) -> Tensor:
    return F.normalize(features(encoder, open_data(images).train)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, help="a small folder of different photographs")
    parser.add_argument("--encoder", required=True, help="as for tilefuse dedup")
    arguments = parser.parse_args()
    photos = [
        Image.open(arguments.data / x).convert("RGB") for x in list_files(arguments.data) if is_image(x)
    ]
    encoder = load_encoder(arguments.encoder)
    originals = unit_features(encoder, photos)
    nearest = (originals @ originals.T).fill_diagonal_(-1).max()
    print(f"The greatest cosine between two of the {len(photos)} photographs is {nearest:.3f}.\n")
    rows = []
    for name, edit in EDITS.items():
        cosines = (originals * unit_features(encoder, [edit(x) for x in photos])).sum(1)
        rows.append([name, *(int((cosines >= x).sum()) for x in THRESHOLDS)])
    print(table(["copy", *(f"{x:.2f}" for x in THRESHOLDS)], rows))


if __name__ == "__main__":
    main()
