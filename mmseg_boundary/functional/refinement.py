"""Redrawing coarse labels from a model's probabilities. Shapes: K classes, (H, W) pixels."""

from __future__ import annotations

from typing import NamedTuple

import cv2
import numpy as np

from .labels import VOID, compute_histogram

# A model's outlines are less precise than those of good polygons, so its cost is bounded.
_MODEL_WEIGHT = 0.4
_MODEL_FLOOR = 0.04  # a probability
_CHANGE_COST = 1.0
_DISTANCE_WEIGHT = 2.25  # per tolerance
_COLOR_NOISE = 2.0  # in 8-bit Lab units
_GAP_TOLERANCES = 2  # the half-width of the widest gap that is filled
_MIN_PROBABILITY = 1e-6


class Disagreement(NamedTuple):
    """A connected region with one label and another predicted class.

    Attributes:
        score: the mean of log(p(prediction) / p(label)), times the square root of the area.
        label, prediction: class indices.
        area: in pixels.
        x, y, width, height: the bounding box.
    """

    score: float
    label: int
    prediction: int
    area: int
    x: int
    y: int
    width: int
    height: int


def refine_labels(
    labels: np.ndarray, probabilities: np.ndarray, image: np.ndarray, tolerance: float
) -> np.ndarray:
    """Move the boundaries of `labels` to the objects' outlines, and fill narrow gaps.

    A pixel takes the nearby class with the lowest sum of three costs: the distance to the class's
    polygons, the model's negative log probability, and the difference from the class's local mean
    color. So no class appears far from its labels, whatever the model predicts.

    Args:
        labels: (H, W) uint8 class indices, and `VOID`.
        probabilities: (K, H, W).
        image: (H, W, 3) uint8 RGB.
        tolerance: the largest error of a polygon, in pixels. Void regions over four times as wide
            are unlabeled objects rather than gaps, and stay void.
    """
    is_labeled = labels != VOID
    gap_radius = _GAP_TOLERANCES * tolerance
    void_centers = _compute_distances(is_labeled) > gap_radius
    is_editable = is_labeled | (_compute_distances(void_centers) > gap_radius + 1)
    max_distances = np.where(is_labeled, np.float32(tolerance), np.float32(2 * gap_radius))
    max_distances[~is_editable] = -1
    colors = cv2.cvtColor(image, cv2.COLOR_RGB2LAB)
    refined = labels.copy()
    min_costs = np.full(labels.shape, np.inf, np.float32)
    for index in np.flatnonzero(compute_histogram(labels)[: len(probabilities)]).tolist():
        mask = labels == index
        distances = _compute_distances(mask)
        pixels = np.nonzero(distances <= max_distances)
        costs = _DISTANCE_WEIGHT / tolerance * distances[pixels] + _CHANGE_COST * ~mask[pixels]
        costs -= _MODEL_WEIGHT * np.log(np.maximum(probabilities[index][pixels], _MODEL_FLOOR))
        costs += np.log(_COLOR_NOISE + _compute_color_differences(colors, mask, pixels, tolerance))
        is_best = costs < min_costs[pixels]
        best_pixels = pixels[0][is_best], pixels[1][is_best]
        min_costs[best_pixels] = costs[is_best]
        refined[best_pixels] = index
    return refined


def _compute_color_differences(
    colors: np.ndarray, mask: np.ndarray, pixels: tuple[np.ndarray, ...], tolerance: float
) -> np.ndarray:
    """Return the distance of the color of each of `pixels` from the mean of `mask` around it."""
    window = (2 * round(_GAP_TOLERANCES * tolerance) + 1,) * 2
    weighted = np.dstack([colors, np.ones_like(colors[..., 0])]) * mask[..., None]
    sums = cv2.boxFilter(weighted, cv2.CV_32F, window, normalize=False)[pixels]
    sums += np.float32(cv2.mean(weighted, mask.view(np.uint8))) / 100  # for an empty window
    return np.linalg.norm(sums[:, :3] / sums[:, 3:] - colors[pixels], axis=1)


def find_disagreements(
    labels: np.ndarray, probabilities: np.ndarray, min_area: float, max_count: int
) -> list[Disagreement]:
    """Return up to `max_count` regions of at least `min_area` pixels, by descending score."""
    predictions = probabilities.argmax(0)
    differs = (labels != predictions) & (labels != VOID)
    rows, columns = np.nonzero(differs)
    log_ratios = np.zeros(labels.shape, np.float32)
    log_ratios[differs] = _compute_logarithm(probabilities[predictions[differs], rows, columns])
    log_ratios[differs] -= _compute_logarithm(probabilities[labels[differs], rows, columns])
    pairs = np.where(differs, labels.astype(np.int32) * VOID + predictions, -1)
    pair_values, pair_areas = np.unique(pairs[differs], return_counts=True)
    regions = []
    for pair in pair_values[pair_areas >= min_area].tolist():
        mask = pairs == pair
        _, components, statistics, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
        sums = np.bincount(components[mask], log_ratios[mask])
        for total, (*box, area) in zip(sums[1:].tolist(), statistics[1:].tolist(), strict=True):
            if area >= min_area:
                label, prediction = divmod(pair, VOID)
                regions.append(Disagreement(total / area**0.5, label, prediction, area, *box))
    return sorted(regions, reverse=True)[:max_count]


def _compute_distances(mask: np.ndarray) -> np.ndarray:
    """Return each pixel's Euclidean distance to `mask`, which is huge if `mask` is empty."""
    return cv2.distanceTransform((~mask).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)


def _compute_logarithm(probabilities: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(probabilities, _MIN_PROBABILITY))
