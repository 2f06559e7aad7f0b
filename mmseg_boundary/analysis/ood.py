"""Evaluation of out-of-distribution (OOD) score maps on a SegmentMeIfYouCan track.

Pixel metrics are computed from per-image sketches. Component metrics need a threshold, which by
default depends on all images, so they are computed in a second pass over the maps on disk.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..fileio.anomaly_layouts import ANOMALY_TABLE
from ..fileio.class_table import ClassTable
from ..fileio.images import write_image
from ..fileio.masks import read_mask
from ..fileio.score_maps import read_score_map, write_score_map
from ..fileio.validation import validate_same_size
from ..functional.ood.components import TRACKS, ComponentScores
from ..functional.ood.curves import Curve, Sketch, apply_threshold
from ..functional.ood.object_sizes import SIZE_BOUNDS, count_detections
from ..utils.errors import UserError
from ..utils.formatting import format_truncated_list
from ..utils.progress import map_in_threads

KEYS = ("AuPRC", "AUROC", "FPR95", "sIoU", "PPV", "meanF1")


class ScoreSketches(NamedTuple):
    """Sketches of one OOD score's distribution over normal and over anomalous pixels."""

    normal: Sketch
    anomalous: Sketch

    @classmethod
    def from_scores(cls, labels: np.ndarray, scores: np.ndarray) -> ScoreSketches:
        """Sketch (H, W) `scores` by (H, W) `labels`: 0 is normal, 1 anomalous, the rest void."""
        return cls(Sketch.from_scores(scores[labels == 0]), Sketch.from_scores(scores[labels == 1]))

    @classmethod
    def merge(cls, sketches: Sequence[ScoreSketches]) -> ScoreSketches:
        """Pool the sketches of several images."""
        return cls(*map(Sketch.merge, zip(*sketches, strict=True)))


@dataclass
class ScoredSample:
    """An image's sketches and the paths of its saved score maps, both by score name."""

    id: str
    label: Path | None
    maps: dict[str, Path]
    image: Path | None = None
    table: ClassTable = ANOMALY_TABLE
    sketches: dict[str, ScoreSketches] = field(default_factory=dict)

    @classmethod
    def from_arrays(
        cls,
        sample_id: str,
        labels: np.ndarray | None,
        maps: Mapping[str, np.ndarray],
        directory: Path,
        saved_names: Iterable[str] | None = None,
    ) -> ScoredSample:
        """Sketch an image's score maps, and save the arrays that component metrics read.

        Args:
            sample_id: The sample id.
            labels: (H, W) uint8 labels of 0, 1 (anomaly) and void, or None if there are none.
            maps: The (H, W) score maps by name.
            directory: A temporary directory for this sample.
            saved_names: The scores whose maps are saved. By default all are.
        """
        sample = cls(sample_id, None, {})
        if labels is not None:
            sample.label = directory / "labels.png"
            write_image(sample.label, labels)
            sample.sketches = {
                name: ScoreSketches.from_scores(labels, scores) for name, scores in maps.items()
            }
        for name in maps if saved_names is None else saved_names:
            sample.maps[name] = directory / f"{name}.npy"
            write_score_map(sample.maps[name], maps[name])
        return sample

    def read_maps(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the (H, W) labels and the (H, W) map of the score `name`."""
        assert self.label is not None
        labels = read_mask(self.label, self.table)
        scores = read_score_map(self.maps[name])
        validate_same_size(self.maps[name], scores.shape, self.label, labels.shape)
        return labels, scores


class OODResult(NamedTuple):
    """The metrics of one OOD score over all images.

    Attributes:
        threshold: the score above which a pixel belongs to a predicted component.
        detections: the sum of `count_detections` at that threshold, over the images with a map.
    """

    curve: Curve
    threshold: float
    values: dict[str, float]
    detections: np.ndarray


def validate_protocol(track: str, threshold: float | None) -> None:
    """Raise a `UserError` if `track` is unknown or `threshold` is not finite."""
    if track not in TRACKS:
        raise UserError(f"Unknown track {track!r}. Choose from: {format_truncated_list(TRACKS)}.")
    if threshold is not None and not math.isfinite(threshold):
        raise UserError(f"threshold is {threshold}; expected a finite number on the scores' scale.")


def evaluate_score(
    samples: Sequence[ScoredSample],
    name: str,
    track: str,
    threshold: float | None = None,
    deployed_threshold: float | None = None,
) -> OODResult:
    """Compute the benchmark's metrics for the OOD score `name`.

    Args:
        samples: The labeled images. Component metrics cover those with a saved map.
        name: The name of the score.
        track: The track, which sets the minimum component sizes.
        threshold: The threshold for component metrics. By default it maximizes pixel F1.
        deployed_threshold: If given, the pixel FPR and TPR at this threshold are added.
    """
    sketches = ScoreSketches.merge([sample.sketches[name] for sample in samples])
    curve = Curve.from_sketches(*sketches)
    if threshold is None:
        threshold = curve.find_best_threshold() if curve.is_defined else math.nan
    component_threshold = threshold

    def score_components(sample: ScoredSample) -> tuple[ComponentScores, np.ndarray]:
        labels, scores = sample.read_maps(name)
        flagged = apply_threshold(scores, component_threshold)
        components = ComponentScores.from_masks(labels, flagged, TRACKS[track])
        return components, count_detections(labels, flagged)

    samples_with_maps = [
        sample for sample in samples if name in sample.maps and not math.isnan(component_threshold)
    ]
    per_image = map_in_threads(score_components, samples_with_maps, f"Components of {name}")
    component_scores = ComponentScores.merge(components for components, _ in per_image)
    detections = sum((counts for _, counts in per_image), np.zeros((len(SIZE_BOUNDS) + 1, 4), int))
    values = curve.compute_metrics() | component_scores.compute_metrics()
    if deployed_threshold is not None:
        values["deployed_FPR"] = 100 * sketches.normal.compute_fraction_above(deployed_threshold)
        values["deployed_TPR"] = 100 * sketches.anomalous.compute_fraction_above(deployed_threshold)
    return OODResult(curve, threshold, values, detections)


def flatten_results(results: Mapping[str, OODResult]) -> dict[str, float]:
    """Return the first score's metrics by bare key and, with several, all as `<key>/<score>`."""
    first = next(iter(results.values()))
    values = first.values | {"threshold": first.threshold}
    if len(results) > 1:
        for name, result in results.items():
            values |= {f"{key}/{name}": value for key, value in result.values.items()}
    return values
