"""A table model's text encoder, with a check that prediction uses the same one as training."""

import dataclasses
import os
from collections.abc import Callable

import numpy as np


@dataclasses.dataclass
class TextEncoder:
    name: str | os.PathLike[str] | None = None
    device: str = "auto"
    probe: np.ndarray | None = None  # the embedding of `text.PROBE`, set on first use
    progress: Callable[[int, int], None] | None = None

    def __call__(self, texts: list[str]) -> np.ndarray:
        from tilefuse.chainzrule import text

        self.name = os.path.expanduser(self.name or text.DEFAULT_ENCODER)
        if os.path.isdir(self.name):
            self.name = os.path.abspath(self.name)
        elif os.path.isabs(self.name):
            raise ValueError(f"the text encoder's folder {self.name} does not exist; give --text-encoder")
        vectors = text.embed([text.PROBE, *texts], self.name, device=self.device, progress=self.progress)
        if self.probe is None:
            self.probe = vectors[0].copy()
        elif not text.same_encoder(self.probe, vectors[0]):
            raise ValueError(
                f"the text encoder {self.name} gives other vectors than the one in training; "
                "give that one to --text-encoder, or fit again"
            )
        return vectors[1:]
