"""The learning-rate search, recipe and seeding of the protocols that train the encoder."""

import contextlib
import math
from collections.abc import Callable, Iterator

import torch
from torch import nn

from tilefuse.encoders.cpu_autocast import avoid_slow_kernels
from tilefuse.training import Recipe
from tilefuse.training.convolutions import widen_lone_pixels

LEARNING_RATES = (1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2)
DEFAULT_LEARNING_RATE = 1e-3
DIVERGED = -1, -math.inf  # sorts below any validation score


def search_learning_rate(score: Callable[[float], tuple[float, ...]]) -> float:
    """Hill-climbs from the default learning rate, up first and otherwise down, while `score` improves."""
    best = start = LEARNING_RATES.index(DEFAULT_LEARNING_RATE)
    best_score = score(LEARNING_RATES[start])
    for direction in (1, -1):
        while 0 <= best + direction < len(LEARNING_RATES):
            next_score = score(LEARNING_RATES[best + direction])
            if next_score <= best_score and not (best_score == DIVERGED and direction < 0):
                break
            best, best_score = best + direction, next_score
        if best != start:
            break
    return LEARNING_RATES[best]


def trial_steps(steps: int) -> int:
    """A learning-rate trial runs for a third of the final training's steps."""
    return math.ceil(steps / 3)


def recipe(steps: int, rate: float) -> Recipe:
    return Recipe(steps, rate, warmup=0.1, max_gradient_norm=5.0)


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds the global RNGs, for weight initialisation and dropout, and restores them afterwards."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":  # torch.manual_seed would also seed the other GPUs, which are not restored
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield


def prepare_for_bfloat16(encoder: nn.Module, device: torch.device) -> None:
    if device.type == "cpu":
        widen_lone_pixels(encoder)
        avoid_slow_kernels(encoder)
