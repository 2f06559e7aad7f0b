"""The files that `pseudo-label` writes for each image, and its tables."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from ...analysis.label_priority import compute_priorities, count_expected_errors
from ...fileio.class_table import ClassTable
from ...fileio.images import write_image
from ...fileio.mask_encoding import write_prediction
from ...fileio.output_guard import OutputGuard
from ...fileio.pairing import Sample
from ...fileio.video import is_video
from ...functional.labels import VOID
from ...utils.errors import UserError
from ...visualization.overlays import draw_overlay
from ...visualization.table import write_csv
from ..inference.predictor import Predictor
from ..inference.result import Prediction
from .sources import SourceImage

RANKING_NAME = "ranking.csv"
SKIPPED_NAME = "skipped.csv"

_REGION_COLOR = 255, 255, 255
_SUFFIXES = {"masks": ".png", "previews": ".jpg", "frames": ".png"}


class LabeledImage(NamedTuple):
    """An image with its mask.

    Attributes:
        counts: the (2, K) result of `count_expected_errors`.
        regions: the fields of each `Disagreement` between the teacher and the image's label.
    """

    sample: Sample
    counts: np.ndarray
    regions: Sequence[Sequence[Any]]


def validate_void_encoding(table: ClassTable) -> None:
    """Raise `UserError` unless a mask of this table can mark a pixel as void."""
    if VOID not in (table.ids if table.has_class_ids else table.colors).values():
        raise UserError(
            "min_confidence marks pixels as void, and the class table has no void id or color. "
            "Add a row named void to it."
        )


def write_mask(path: Path, indices: np.ndarray, table: ClassTable) -> None:
    """Save (H, W) class `indices` as the dataset's labels are: in ids, or else in colors."""
    if table.has_class_ids:
        write_prediction(path, table.encode_mask(indices), table.encoding, table)
        return
    colors = np.zeros((256, 3), np.uint8)
    for color, index in reversed(list(table.colors.items())):
        colors[index] = color
    write_image(path, colors[indices])


class PseudoLabelWriter:
    """Labels images into a guarded directory. An image whose pixels are unchanged is kept.

    Args:
        guard: of the output directory.
        predictor: the teacher.
        table: the class table of the training set, whose ids the masks get.
        min_confidence: pixels whose class has a lower probability become void.
    """

    def __init__(
        self, guard: OutputGuard, predictor: Predictor, table: ClassTable, min_confidence: float
    ) -> None:
        self.guard = guard
        self.predictor = predictor
        self.table = table
        self.min_confidence = min_confidence

    def find_result(self, source: SourceImage) -> LabeledImage | None:
        """Return what an earlier run made of `source`, if its pixels are unchanged."""
        sample = self._get_sample(source)
        record = self.guard.get_inputs().get(f"image {source.name}") or {}
        has_files = sample.label.exists() and sample.image.exists()
        if has_files and record.get("digest") == self.hash_source(source):
            return LabeledImage(sample, np.array(record["counts"]), record["regions"])
        return None

    def hash_source(self, source: SourceImage) -> str:
        """Return a digest of the inputs of the mask of `source`, the settings aside."""
        pixels = np.ascontiguousarray(source.content)
        return f"{hashlib.sha256(pixels.data).hexdigest()[:32]} {pixels.shape}"

    def compute_mask(
        self, source: SourceImage, prediction: Prediction, is_confident: np.ndarray
    ) -> tuple[np.ndarray, list[Any]]:
        """Return the (H, W) class indices to save, and the `regions` of the `LabeledImage`."""
        return np.where(is_confident, prediction.classes, np.uint8(VOID)), []

    def load_image(self, source: SourceImage) -> dict[str, Any]:
        """Return the teacher's input. A video frame is saved first, and read as training will."""
        sample = self._get_sample(source)
        self.guard.remove_paths([sample.label])  # it must not outlive the record of its old image
        if is_video(source.path):
            write_image(sample.image, np.asarray(source.content))
        return self.predictor.load_image(sample.image)

    def write_results(self, source: SourceImage, prediction: Prediction) -> LabeledImage:
        """Write the mask and the preview of `source`."""
        sample = self._get_sample(source)
        confidence = prediction.compute_confidence(1)
        counts = count_expected_errors(prediction.classes, confidence, len(self.table)).round(1)
        indices, regions = self.compute_mask(source, prediction, confidence >= self.min_confidence)
        preview = draw_overlay(prediction.image, indices, self.table)
        for *_, x, y, width, height in regions:
            cv2.rectangle(preview, (x, y, width, height), _REGION_COLOR, 1 + len(preview) // 500)
        write_image(self._get_path("previews", source.name), preview)
        record = {"digest": self.hash_source(source), "counts": counts.tolist(), "regions": regions}
        self.guard.record_inputs({f"image {source.name}": record})
        write_mask(sample.label, indices, self.table)
        return LabeledImage(sample, counts, regions)

    def remove_other_images(self, names: Sequence[str]) -> None:
        """Delete what earlier runs wrote for images that are not in `names`."""
        directory = self.guard.directory
        current_paths = {self._get_path(kind, name) for kind in _SUFFIXES for name in names}
        self.guard.remove_paths(
            path
            for path in self.guard.list_files()
            if path.relative_to(directory).parts[0] in _SUFFIXES and path not in current_paths
        )

    def write_tables(self, images: Sequence[LabeledImage]) -> None:
        """List `images` by descending priority for manual labeling."""
        counts = np.stack([image.counts for image in images])
        priorities = compute_priorities(counts)
        totals = priorities.sum(1)
        rows = [["rank", "name", "priority", "mean_confidence", "most_uncertain_class", "image"]]
        for rank, index in enumerate(np.argsort(-totals, kind="stable"), 1):
            pixel_count, error_count = counts[index].sum(1)
            sample = images[index].sample
            values = [f"{totals[index]:.6f}", f"{1 - error_count / max(pixel_count, 1):.4f}"]
            class_name = self.table.names[priorities[index].argmax()]
            rows.append([str(rank), sample.id, *values, class_name, str(sample.image)])
        write_csv(self.guard.directory / RANKING_NAME, rows)

    def _get_path(self, kind: str, name: str) -> Path:
        return self.guard.directory / kind / f"{name}{_SUFFIXES[kind]}"

    def _get_sample(self, source: SourceImage) -> Sample:
        image_path = self._get_path("frames", source.name) if is_video(source.path) else source.path
        return Sample(source.name, image_path, self._get_path("masks", source.name))
