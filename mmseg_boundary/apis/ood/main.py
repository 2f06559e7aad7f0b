"""Calibration and out-of-distribution (OOD) evaluation of a checkpoint."""

from __future__ import annotations

import copy
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmengine import Config
from mmengine.dist import is_main_process
from mmengine.logging import print_log

from ...datasets.context import get_context, iterate_subdatasets, validate_same_classes
from ...datasets.preparation import get_dataset_table
from ...engine.config import build_dataset, get_tta_pipeline, iterate_nodes
from ...engine.data_validation import validate_dataset
from ...engine.unpaired_files import report_unpaired_files
from ...evaluation import CalibrationMetric, OODMetric
from ...fileio.calibration_settings import (
    SETTINGS_FILE,
    validate_calibration_settings,
    write_calibration_settings,
)
from ...fileio.class_table import ClassTable
from ...fileio.output_guard import guard_directory
from ...functional.labels import VOID
from ...models.uncertainty import CALIBRATED_SCORES
from ...utils.errors import UserError
from .scorer import Scorer


@dataclass(frozen=True)
class OODSettings:
    """A trained model and its inference settings.

    Attributes:
        scores: the names of the anomaly scores. Empty selects all that one forward pass gives.
        tta: whether to apply test-time augmentation.
        amp: whether to use mixed precision, if there is a GPU.
        batch_size: the maximum number of images in a forward pass.
    """

    config: Config
    checkpoint: str
    scores: Sequence[str] = ()
    tta: bool = False
    amp: bool = False
    batch_size: int = 1

    def build_pipeline(self, tta: bool) -> list[dict[str, Any]]:
        """Copy the test pipeline, or `tta_pipeline` if `tta`, with `LoadLabel` as label loader."""
        dataset_config = _find_pipeline_nodes(self.config.test_dataloader.dataset)[0]
        transforms = copy.deepcopy(
            get_tta_pipeline(self.config) if tta else dataset_config["pipeline"]
        )
        for transform in iterate_nodes(transforms):
            if transform.get("type") == "LoadAnnotations":
                transform.clear()
                transform["type"] = "LoadLabel"
        return transforms

    def build_scorer(
        self, pipeline: list[dict[str, Any]], table: ClassTable | None, calibration: Path | None
    ) -> Scorer:
        """Load the model. See `Scorer` for the arguments."""
        options = self.scores, calibration, self.batch_size, self.amp
        return Scorer(self.config, self.checkpoint, pipeline, table, *options)

    def build_own_dataset(self, split: str) -> Any:
        """Return the model's own `split` dataset, with the test pipeline and void labels of 255."""
        build_dataset(self.config, split)
        config = copy.deepcopy(self.config)
        for node in _find_pipeline_nodes(config[f"{split}_dataloader"].dataset):
            node["pipeline"] = self.build_pipeline(tta=False)
        dataset = build_dataset(config, split)
        for subdataset in iterate_subdatasets(dataset):
            get_context(subdataset).ignore_index = VOID
        return dataset


def _find_pipeline_nodes(dataset: dict[str, Any]) -> list[dict[str, Any]]:
    return [node for node in iterate_nodes(dataset) if "pipeline" in node]


def calibrate_model(
    settings: OODSettings,
    output_directory: Path,
    false_positive_rate: float = 0.01,
    image_count: int = 64,
) -> dict[str, float]:
    """Fit the OOD reference on the training set; measure ECE and thresholds on the validation set.

    Args:
        settings: the model and its inference settings.
        output_directory: where the calibration is written.
        false_positive_rate: the fraction of labeled validation pixels above each threshold.
        image_count: the maximum number of training images that the reference is fitted on.

    Returns:
        The calibration metrics by name.
    """
    if image_count < 1:
        raise UserError(f"--frames is {image_count}. Pass a value of at least 1.")
    metric = CalibrationMetric(false_positive_rate, out_dir=str(output_directory))
    pipeline = settings.build_pipeline(settings.tta)
    training_set, validation_set = map(settings.build_own_dataset, ("train", "val"))
    validate_dataset(validation_set)
    validate_dataset(training_set, max_samples=image_count)
    validate_same_classes([training_set, validation_set], None)
    file_names = ["summary.json", "report.html", "reference.npz", SETTINGS_FILE]
    with guard_directory(output_directory, "calibrate", file_names, is_primary=is_main_process()):
        table = get_dataset_table(validation_set)
        scorer = settings.build_scorer(pipeline, table, output_directory)
        scorer.fit_reference(training_set, image_count, output_directory)
        metrics = scorer.evaluate(validation_set, metric)
        if is_main_process():
            write_calibration_settings(output_directory, settings.tta)
    return metrics


def evaluate_benchmark(
    settings: OODSettings,
    benchmark: str | dict[str, Any],
    root: Path,
    output_directory: Path,
    calibration: Path | None = None,
    split: str | None = None,
    short_side: int | None = None,
    **metric_options: Any,
) -> dict[str, float]:
    """Evaluate OOD detection on an anomaly benchmark.

    Args:
        settings: the model and its inference settings.
        benchmark: the benchmark's name, such as `RoadAnomaly21`, or a dataset config without
            `data_root` and `pipeline`.
        root: the benchmark's data root.
        output_directory: where the report is written.
        calibration: a calibration directory. If it is None and a score needs one, it is created
            in `output_directory`/calibration.
        split: the benchmark's split, or None for its default.
        short_side: resize each image so that its shorter side has this many pixels.
        **metric_options: arguments of `OODMetric`.

    Returns:
        The metrics by name.
    """
    if calibration:
        validate_calibration_settings(calibration, settings.tta)
    transforms = settings.build_pipeline(settings.tta)
    if short_side is not None:
        if short_side < 1 or settings.tta:
            raise UserError(
                f"--short-side is {short_side}. It must be at least 1, and cannot be combined "
                "with --tta."
            )
        loader, *other_transforms = (
            transform for transform in transforms if transform["type"] != "Resize"
        )
        scale = 100 * short_side, short_side
        transforms = [
            loader,
            {"type": "Resize", "scale": scale, "keep_ratio": True},
            *other_transforms,
        ]
    if metric_options.get("submit_as"):
        split = split or "all"
    dataset: dict[str, Any] = {"type": "AnomalyDataset", "benchmark": benchmark, "split": split}
    if isinstance(benchmark, dict):
        dataset = dict(benchmark)
    dataset |= {"data_root": str(root), "pipeline": transforms}
    # Invalid files must fail before the calibration starts.
    config = Config({"test_dataloader": {"dataset": dataset}}, filename=settings.config.filename)
    test_set = build_dataset(config, "test")
    validate_dataset(test_set)
    report_unpaired_files([test_set])
    file_names = ["summary.json", "report.html", "scores.csv", "scores.md", "scores.tex"]
    with guard_directory(output_directory, "test-ood", file_names, is_primary=is_main_process()):
        if calibration is None and _should_calibrate(settings):
            calibration = output_directory / "calibration"
            calibrate_model(settings, calibration)
        metric = OODMetric(
            calibration=str(calibration) if calibration else None,
            out_dir=str(output_directory),
            checkpoint=settings.checkpoint,
            **metric_options,
        )
        metric.dataset_meta = test_set.metainfo
        scorer = settings.build_scorer(transforms, None, calibration)
        if calibration:
            scorer.read_reference(calibration)
        return scorer.evaluate(test_set, metric)


def _should_calibrate(settings: OODSettings) -> bool:
    if settings.scores:
        return any(name in CALIBRATED_SCORES for name in settings.scores)
    try:
        build_dataset(settings.config, "train")
    except UserError as error:
        message = f"{error}\nThe novelty score is omitted, because it needs training images."
        print_log(message, "current", logging.WARNING)
        return False
    return True
