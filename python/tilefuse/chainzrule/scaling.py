"""Standardisation at any magnitude. Statistics are taken in units of 2**exponent, so no sum overflows."""

from dataclasses import dataclass

import numpy as np

LINEAR_LIMIT, LIMIT = 3.0, 6.0  # z-scores are unchanged up to the first, and never exceed the second
_FLOAT64_MAX = np.finfo(np.float64).max


@dataclass(frozen=True)
class Scale:
    """The mean and standard deviation of a column, in units of 2**exponent.

    A `deviation` of 0 marks a constant column, whose values all standardise to 0.
    """

    exponent: int
    mean: float
    deviation: float

    @classmethod
    def fit(cls, values: np.ndarray) -> "Scale":
        """Computes the statistics of `values`, which must be finite."""
        if not len(values):
            return cls(0, 0.0, 0.0)
        exponent = _exponent(values)
        scaled = np.ldexp(values, -exponent)
        if scaled.min() == scaled.max():
            return cls(exponent, float(scaled[0]), 0.0)
        return cls(exponent, float(scaled.mean()), float(scaled.std()))

    @classmethod
    def fit_robust(cls, values: np.ndarray) -> "Scale":
        """Like `fit`, on values clipped to [p5 - w, p95 + w] with w = p95 - p5 (±4.9 sigma if normal)."""
        if len(values) < 5:
            return cls.fit(values)
        rank = -(-len(values) // 20)
        low, high = np.sort(values)[[rank, -1 - rank]]
        if low == high:  # nearly constant: clipping would erase the only values that differ
            return cls.fit(values)
        with np.errstate(over="ignore"):
            return cls.fit(values.clip(low - (high - low), high + (high - low)))

    def standardise(self, values: np.ndarray) -> np.ndarray:
        """Returns z-scores, which may be infinite for values far out of range."""
        if self.deviation == 0:
            return np.zeros_like(values)
        with np.errstate(over="ignore"):
            return (np.ldexp(values, -self.exponent) - self.mean) / self.deviation

    def restore(self, z_scores: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.ldexp(z_scores * self.deviation + self.mean, self.exponent).clip(
                -_FLOAT64_MAX, _FLOAT64_MAX
            )


def compress(z_scores: np.ndarray) -> np.ndarray:
    """Soft clipping: the identity up to ±LINEAR_LIMIT, then smooth and monotonic towards ±LIMIT."""
    magnitude, headroom = np.abs(z_scores), LIMIT - LINEAR_LIMIT
    compressed = LIMIT - headroom * headroom / (np.maximum(magnitude, LINEAR_LIMIT) - LINEAR_LIMIT + headroom)
    return np.where(magnitude <= LINEAR_LIMIT, z_scores, np.copysign(compressed, z_scores))


def _exponent(values: np.ndarray) -> int:
    return int(np.frexp(np.abs(values).max())[1])
