"""Embeds reviews with a frozen sentence encoder."""

import argparse
from pathlib import Path

from benchmarks.replication.command import log
from benchmarks.replication.heads import Split
from benchmarks.replication.reviews import Reviews
from tilefuse.chainzrule.text import embed


def add_encoder_options(parser: argparse.ArgumentParser) -> None:
    encoder = "sentence-transformers/all-mpnet-base-v2"
    parser.add_argument("--encoder", default=encoder, help="a hub name or a folder")
    parser.add_argument("--cache", type=Path, help="a folder for the vectors; by default the user's cache")


def embedded(split: Reviews, arguments: argparse.Namespace) -> Split:
    vectors = embed(
        split.texts,
        arguments.encoder,
        device=arguments.device,
        cache=arguments.cache or True,
        progress=lambda done, total: log(f"embedded {done} of {total} texts"),
    )
    return vectors, split.labels
