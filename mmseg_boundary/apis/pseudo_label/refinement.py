"""`pseudo-label --refine`: redrawing the training set's own labels, and listing likely errors."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ...fileio.pairing import Sample
from ...fileio.result_cache import hash_files_cached
from ...fileio.validation import read_labels
from ...functional.refinement import Disagreement, find_disagreements, refine_labels
from ...visualization.table import write_csv
from ..inference.result import Prediction
from .sources import SourceImage
from .writer import LabeledImage, PseudoLabelWriter

ERRORS_NAME = "label_errors.csv"

_DEFAULT_TOLERANCE = 0.01  # as a fraction of the image's shorter side
_MIN_TOLERANCE = 2.0
_MIN_ERROR_TOLERANCES = 2  # the side of a square with the area of the smallest listed region
_MAX_ERRORS_PER_IMAGE = 5


class RefinementWriter(PseudoLabelWriter):
    """Writes refined labels in place of the teacher's own.

    Args:
        samples: the training samples by name.
        tolerance: the largest error of a polygon in pixels, or None to derive it from each image.
        *args: those of `PseudoLabelWriter`.
    """

    def __init__(self, samples: Mapping[str, Sample], tolerance: float | None, *args: Any) -> None:
        super().__init__(*args)
        self.samples = samples
        self.tolerance = tolerance

    def hash_source(self, source: SourceImage) -> str:
        label_digest = hash_files_cached(self.samples[source.name].label)[:32]
        return f"{super().hash_source(source)} {label_digest}"

    def compute_mask(
        self, source: SourceImage, prediction: Prediction, is_confident: np.ndarray
    ) -> tuple[np.ndarray, list[Any]]:
        labels = read_labels(self.samples[source.name], self.table, self.predictor.loader)
        tolerance = self.tolerance or max(_DEFAULT_TOLERANCE * min(labels.shape), _MIN_TOLERANCE)
        probabilities = prediction.probabilities[: len(self.table)]
        refined = refine_labels(labels, probabilities, prediction.image, tolerance)
        refined = np.where(is_confident, refined, labels)
        min_area = (_MIN_ERROR_TOLERANCES * tolerance) ** 2
        return refined, find_disagreements(refined, probabilities, min_area, _MAX_ERRORS_PER_IMAGE)

    def write_tables(self, images: Sequence[LabeledImage]) -> None:
        super().write_tables(images)
        write_csv(self.guard.directory / ERRORS_NAME, self._iterate_error_rows(images))

    def _iterate_error_rows(self, images: Sequence[LabeledImage]) -> Iterator[list[str]]:
        yield ["rank", "name", *Disagreement._fields, "image", "label_file"]
        errors = [
            (Disagreement(*values), image.sample.id) for image in images for values in image.regions
        ]
        for rank, (error, name) in enumerate(sorted(errors, reverse=True), 1):
            score, label, prediction, *geometry = error
            classes = self.table.names[label], self.table.names[prediction]
            paths = self.samples[name].image, self.samples[name].label
            values = rank, name, f"{score:.1f}", *classes, *geometry, *paths
            yield list(map(str, values))
