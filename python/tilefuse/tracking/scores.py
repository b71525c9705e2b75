"""Tracking metrics: DAVIS's region similarity J and boundary accuracy F, and JHMDB's PCK."""

import math

import numpy as np
from scipy.spatial import KDTree

PCK_THRESHOLDS = (0.1, 0.2, 0.3, 0.4, 0.5)
_BOUNDARY_TOLERANCE = 0.008  # of the frame's diagonal
_BODY_SIZE = 0.6  # of the diagonal of the box around the true keypoints


def region_similarity(predicted: np.ndarray, true: np.ndarray) -> float:
    """J: the intersection of two boolean masks over their union, and 1 if both are empty."""
    union = np.count_nonzero(predicted | true)
    return np.count_nonzero(predicted & true) / union if union else 1.0


def boundary_accuracy(predicted: np.ndarray, true: np.ndarray) -> float:
    """F: the harmonic mean of boundary precision and recall, within a tolerance in pixels."""
    predicted_edge, true_edge = _boundary(predicted), _boundary(true)
    if not len(predicted_edge) or not len(true_edge):
        return float(len(predicted_edge) == len(true_edge))
    tolerance = math.ceil(_BOUNDARY_TOLERANCE * math.hypot(*true.shape))
    precision, recall = (
        float(np.mean(KDTree(other).query(points, distance_upper_bound=tolerance + 1)[0] <= tolerance))
        for points, other in ((predicted_edge, true_edge), (true_edge, predicted_edge))
    )
    return 2 * precision * recall / (precision + recall) if precision else 0.0


def _boundary(mask: np.ndarray) -> np.ndarray:
    """The (row, column) pairs (N, 2) of pixels that differ from their right, lower or diagonal neighbour."""
    padded = np.pad(mask, ((0, 1), (0, 1)), mode="edge")
    return np.argwhere((mask != padded[:-1, 1:]) | (mask != padded[1:, :-1]) | (mask != padded[1:, 1:]))


def keypoint_errors(predicted: np.ndarray, true: np.ndarray) -> np.ndarray:
    """The distances (K,) between two sets of keypoints (K, 2) over the body size. NaN without truth."""
    known = true[~np.isnan(true).any(1)]
    size = _BODY_SIZE * np.linalg.norm(np.ptp(known, axis=0)) if len(known) else 0
    return np.linalg.norm(predicted - true, axis=1) / (size or np.nan)
