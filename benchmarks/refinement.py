"""Measure `pseudo-label --refine` on CamVid's training labels, coarsened, against the fine ones.

    python -m benchmarks.refinement WORK_DIR [VARIANT...]

In the variant `polygons`, each region is a polygon within 4 px of it. `gaps` also makes 3 px on
each side of a polygon's edges void, as in Cityscapes' coarse labels. In every tenth image, one
region gets a wrong class. Those images measure `label_errors.csv`, and the others the masks,
except for a fifth of the images, on some of which the refinement's weights were chosen.
"""

from __future__ import annotations

import csv
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from mmseg_boundary.apis.pseudo_label.main import PseudoLabelOptions, generate_pseudo_labels
from mmseg_boundary.apis.pseudo_label.refinement import ERRORS_NAME
from mmseg_boundary.apis.pseudo_label.writer import write_mask
from mmseg_boundary.engine.config import load_config
from mmseg_boundary.fileio.builtin_classes import CAMVID
from mmseg_boundary.fileio.layouts import find_camvid_samples
from mmseg_boundary.fileio.masks import read_mask
from mmseg_boundary.fileio.pairing import Sample
from mmseg_boundary.functional.labels import VOID
from mmseg_boundary.metrics import SegmentationEvaluator
from mmseg_boundary.utils.allocator import configure_allocator

from .coarse_labels import coarsen_labels
from .timing import SHARED_DIRECTORY, save_results

DATA_ROOT = SHARED_DIRECTORY / "data" / "CamVid"
GAP_BY_VARIANT = {"polygons": 0, "gaps": 3}

_ERROR_INTERVAL = 10
_TUNING_OFFSETS = 3, 5  # in each interval
_ERROR_AREAS = 200, 20_000


def add_gaps(labels: np.ndarray, width: int) -> np.ndarray:
    """Make the pixels within `width` of another label void."""
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * width + 1,) * 2)
    return np.where(cv2.morphologyEx(labels, cv2.MORPH_GRADIENT, kernel), np.uint8(VOID), labels)


def plant_error(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Give a random region of `labels` a random other class, in place, and return its mask."""
    regions = []
    for index in range(len(CAMVID)):
        _, components, statistics, _ = cv2.connectedComponentsWithStats(np.uint8(labels == index))
        for component, area in enumerate(statistics[1:, cv2.CC_STAT_AREA], 1):
            if _ERROR_AREAS[0] <= area <= _ERROR_AREAS[1]:
                regions.append((index, components == component))
    index, region = regions[rng.integers(len(regions))]
    labels[region] = (index + rng.integers(1, len(CAMVID))) % len(CAMVID)
    return region


def write_dataset(root: Path, samples: Sequence[Sample], gap: int) -> dict[str, np.ndarray]:
    """Write a training split with coarse labels, and return the planted errors by sample id."""
    root.mkdir(parents=True, exist_ok=True)
    if not (root / "train").exists():
        (root / "train").symlink_to(samples[0].image.parent.absolute())
    rng = np.random.default_rng(0)
    errors = {}
    for index, sample in enumerate(samples):
        labels = add_gaps(coarsen_labels(read_mask(sample.label, CAMVID), 4.0), gap)
        if index % _ERROR_INTERVAL == 0:
            errors[sample.id] = plant_error(labels, rng)
        write_mask(root / "trainannot" / f"{sample.id}.png", labels, CAMVID)
    return errors


def score_masks(directory: Path, samples: Sequence[Sample]) -> dict[str, float]:
    evaluator = SegmentationEvaluator(CAMVID)
    for sample in samples:
        mask = read_mask(directory / f"{sample.id}.png", CAMVID)
        evaluator.update(mask, read_mask(sample.label, CAMVID))
    metrics = evaluator.compute()
    return {key: metrics[key] for key in ("mIoU", "thin_mIoU", "BIoU@3")}


def score_error_list(path: Path, errors: dict[str, np.ndarray]) -> dict[str, int]:
    """Count the planted errors that lie in a listed box, with at least half of the listed area."""
    with path.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    ranks: dict[str, int] = {}
    for row in filter(lambda row: row["name"] in errors, rows):
        x, y, width, height, area = (int(row[key]) for key in ("x", "y", "width", "height", "area"))
        if errors[row["name"]][y : y + height, x : x + width].sum() >= area / 2:
            ranks.setdefault(row["name"], int(row["rank"]))
    counts = {f"in the top {n}": sum(rank <= n for rank in ranks.values()) for n in (50, 100)}
    return {"planted": len(errors), "rows": len(rows), "listed": len(ranks)} | counts


def measure_variant(directory: Path, gap: int) -> dict[str, Any]:
    samples = find_camvid_samples(DATA_ROOT, "train")
    errors = write_dataset(directory / "data", samples, gap)
    options = {"val_dataloader": None, "test_dataloader.dataset.split": "train"}
    config = load_config("resnet18_camvid_control", directory / "data", options)
    generate_pseudo_labels(config, PseudoLabelOptions(directory / "refined", refine=True))
    unchanged = [
        sample
        for index, sample in enumerate(samples)
        if index % _ERROR_INTERVAL not in (0, *_TUNING_OFFSETS)
    ]
    return {
        "coarse": score_masks(directory / "data/trainannot", unchanged),
        "refined": score_masks(directory / "refined/masks", unchanged),
        "errors": score_error_list(directory / "refined" / ERRORS_NAME, errors),
    }


if __name__ == "__main__":
    configure_allocator()
    for name in sys.argv[2:] or GAP_BY_VARIANT:
        result = measure_variant(Path(sys.argv[1], name), GAP_BY_VARIANT[name])
        save_results("refinement", {name: result})
