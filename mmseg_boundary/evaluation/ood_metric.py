"""`OODMetric` for data with out-of-distribution (OOD) objects, `CalibrationMetric` for the rest."""

from __future__ import annotations

import ast
import re
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.dist import get_dist_info
from mmengine.evaluator import BaseMetric
from mmengine.logging import MessageHub, print_log
from mmseg.registry import METRICS

from ..analysis.calibration import read_thresholds, summarize_calibration, write_calibration
from ..analysis.ood import (
    ScoredSample,
    evaluate_score,
    flatten_results,
    validate_protocol,
)
from ..analysis.reports.ood import write_ood_report
from ..analysis.submission import validate_method_name, write_submission
from ..functional.labels import VOID, compute_histogram
from ..functional.metrics.reliability import compute_reliability_sums
from ..functional.ood.curves import Sketch
from ..functional.ood.logit_scores import LOGIT_SCORES
from ..utils.background import BackgroundWorkers, count_available_cores
from ..utils.errors import UserError
from ..utils.formatting import format_truncated_list
from .utils import EvaluatedSample, assign_sample_ids, get_output_directory, get_stage_info

_MAX_THREADS = 4


class ScoreMetric(BaseMetric):
    """Uses an `UncertaintyModel`'s OOD scores, or computes those that need only the logits.

    `process` validates a sample and leaves its measurement to worker threads. `evaluate` waits.
    """

    default_prefix = ""

    def __init__(self, scores: Sequence[str], out_dir: str | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.scores = [scores] if isinstance(scores, str) else scores
        self.out_dir = out_dir
        thread_count = min(count_available_cores(), _MAX_THREADS)
        self._workers = BackgroundWorkers(thread_count, self._append_result, thread_count)
        self._sample_count = 0

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        rank, world_size = get_dist_info()
        for data_sample in data_samples:
            position = self._sample_count * world_size + rank
            self._workers.submit(self.prepare_measurement(data_sample, position))
            self._sample_count += 1

    def prepare_measurement(
        self, data_sample: Mapping[str, Any], position: int
    ) -> Callable[[], Any]:
        """Validate a sample and copy it to the CPU. Return the function that computes its result.

        Both are thread-safe. `position` is the sample's index among those of all ranks.
        """
        raise NotImplementedError

    def _append_result(self, result: Any) -> None:
        self.results.append(result)

    def evaluate(self, size: int) -> dict[str, float]:
        self._sample_count = 0
        self._workers.wait()
        return super().evaluate(size)

    def _get_score_maps(self, data_sample: Mapping[str, Any]) -> dict[str, np.ndarray]:
        model_scores = data_sample.get("ood_scores", {})
        maps = {}
        for name in self.scores or model_scores or LOGIT_SCORES:
            if name not in model_scores and name not in LOGIT_SCORES:
                choices = format_truncated_list({**model_scores, **LOGIT_SCORES}, 20)
                raise UserError(
                    f"The model returns no score {name!r}. Wrap it in an UncertaintyModel that "
                    f"does, or choose from: {choices}."
                )
            scores = model_scores.get(name)
            if scores is None:
                scores = LOGIT_SCORES[name](data_sample["seg_logits"]["data"].float())
            if not scores.isfinite().all():
                raise UserError(
                    f"{name} is not finite on {data_sample.get('img_path')}. Check the model."
                )
            maps[name] = scores.cpu().numpy()
        return maps

    @staticmethod
    def _get_labels(data_sample: Mapping[str, Any], maps: Mapping[str, np.ndarray]) -> np.ndarray:
        labels = data_sample["gt_sem_seg"]["data"].to(torch.uint8).squeeze(0).cpu().numpy()
        shape = next(iter(maps.values())).shape
        if labels.shape != shape:
            raise UserError(
                f"{data_sample.get('img_path')} is of shape {shape} and its labels of "
                f"{labels.shape}. Save both at one size, and load the labels after any Resize in "
                "the pipeline."
            )
        return labels


@METRICS.register_module()
class OODMetric(ScoreMetric):
    """SegmentMeIfYouCan's metrics and a report. The first OOD score's keys have no suffix.

    A sample uses 64 KB of memory for each score. The score maps that component metrics need are
    kept in a temporary directory, which the main process must be able to read.

    Args:
        track: `anomaly` or `obstacle`; by default that of the dataset.
        scores: the OOD scores to evaluate; by default all that the model returns.
        threshold: segments the first score into components; by default that of the best pixel F1.
        all_components: compute sIoU, PPV and meanF1 for every score, not only the first.
        calibration: a calibration directory. Adds the pixel-level TPR and FPR at its thresholds.
        submit_as: a method name. Writes submission.zip, which includes unlabeled images.
        out_dir: the output directory; by default the work directory.
        checkpoint: the model's name in the report; by default the running test's `load_from`.
    """

    def __init__(
        self,
        track: str | None = None,
        scores: Sequence[str] = (),
        threshold: float | None = None,
        all_components: bool = False,
        calibration: str | None = None,
        submit_as: str | None = None,
        out_dir: str | None = None,
        checkpoint: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(scores, out_dir, **kwargs)
        validate_protocol(track or "anomaly", threshold)
        if submit_as is not None:
            validate_method_name(submit_as)
        self.track = track
        self.threshold = threshold
        self.all_components = all_components
        self.calibrated_thresholds = read_thresholds(Path(calibration)) if calibration else {}
        self.submit_as = submit_as
        self.checkpoint = checkpoint
        self._temporary_directory: tempfile.TemporaryDirectory[str] | None = None
        self._directory_lock = threading.Lock()

    def prepare_measurement(
        self, data_sample: Mapping[str, Any], position: int
    ) -> Callable[[], Any]:
        sample = EvaluatedSample.from_data_sample(data_sample, position)
        maps = self._get_score_maps(data_sample)
        labels = None
        if "gt_sem_seg" in data_sample:
            labels = self._get_labels(data_sample, maps)
            invalid = (np.flatnonzero(compute_histogram(labels)[2:VOID]) + 2).tolist()
            if invalid:
                raise UserError(
                    f"The labels of {sample.key} contain {format_truncated_list(invalid)}. "
                    "OODMetric needs 0, 1 (anomaly) and 255; use it with an AnomalyDataset."
                )
        with self._directory_lock:
            directory = self._get_temporary_directory() / str(sample.position)
        return partial(self._measure_sample, sample, maps, labels, directory)

    def _measure_sample(
        self,
        sample: EvaluatedSample,
        maps: Mapping[str, np.ndarray],
        labels: np.ndarray | None,
        directory: Path,
    ) -> tuple[EvaluatedSample, ScoredSample]:
        """Sketch each score, and save in `directory` what the component metrics need."""
        names = list(maps)
        saved_names = names if self.all_components and labels is not None else names[:1]
        scored = ScoredSample.from_arrays(sample.key, labels, maps, directory, saved_names)
        scored.image = sample.image
        return sample, scored

    def _get_temporary_directory(self) -> Path:
        if self._temporary_directory is None:
            parent = get_output_directory(self.out_dir)
            if parent:
                parent.mkdir(parents=True, exist_ok=True)
            self._temporary_directory = tempfile.TemporaryDirectory(prefix=".scores-", dir=parent)
        return Path(self._temporary_directory.name)

    def evaluate(self, size: int) -> dict[str, float]:
        try:
            return super().evaluate(size)
        finally:
            if self._temporary_directory:
                self._temporary_directory.cleanup()
            self._temporary_directory = None

    def compute_metrics(
        self, results: list[tuple[EvaluatedSample, ScoredSample]]
    ) -> dict[str, float]:
        track = self.track or (self.dataset_meta or {}).get("track", "anomaly")
        output_directory = get_output_directory(self.out_dir)
        scored_samples = [scored for _, scored in results]
        sample_ids = assign_sample_ids([sample for sample, _ in results])
        for scored, sample_id in zip(scored_samples, sample_ids, strict=True):
            scored.id = sample_id
        primary_score = next(iter(scored_samples[0].maps))
        if self.submit_as:
            maps = {scored.id: scored.maps[primary_score] for scored in scored_samples}
            archive = write_submission(maps, track, self.submit_as, output_directory or Path())
            print_log(f"{archive} contains {primary_score} for {len(maps)} images", "current")
        labeled = [scored for scored in scored_samples if scored.label]
        if not labeled:
            return {}
        thresholds = {primary_score: self.threshold}
        evaluations = {
            name: evaluate_score(
                labeled, name, track, thresholds.get(name), self.calibrated_thresholds.get(name)
            )
            for name in labeled[0].sketches
        }
        if output_directory:
            page = write_ood_report(
                evaluations, labeled, track, output_directory, self._get_sources()
            )
            print_log(f"The report is {output_directory / 'report.html'}\n{page.text()}", "current")
        return flatten_results(evaluations)

    def _get_sources(self) -> dict[str, str]:
        """Return the checkpoint and the dataset of this evaluation, where they are known."""
        sources = {
            "Checkpoint": self.checkpoint or _get_checkpoint_name(),
            "Dataset": (self.dataset_meta or {}).get("description"),
        }
        return {caption: value for caption, value in sources.items() if value}


def _get_checkpoint_name() -> str | None:
    """Return `load_from` of a running test, or the iteration of a validation during training.

    A metric cannot reach its runner, but every runner publishes its config to the `MessageHub`.
    """
    current_stage = get_stage_info()
    if current_stage.get("iteration"):
        return f"iteration {current_stage['iteration']}"
    config_text = MessageHub.get_current_instance().get_info("cfg", "")
    match = re.search(r"^load_from ?= ?(['\"].*)$", config_text, re.MULTILINE)
    return ast.literal_eval(match[1]) if match else None


@METRICS.register_module()
class CalibrationMetric(ScoreMetric):
    """The expected calibration error, and a deployment threshold for each score.

    Args:
        false_positive_rate: the fraction of labeled pixels that a threshold flags.
        scores: the OOD scores to calibrate; by default all that the model returns.
        out_dir: the output directory; by default `calibration` in the work directory.
    """

    def __init__(
        self,
        false_positive_rate: float = 0.01,
        scores: Sequence[str] = (),
        out_dir: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(scores, out_dir, **kwargs)
        if not 0 < false_positive_rate < 1:
            raise UserError(
                f"false_positive_rate={false_positive_rate}; expected a fraction between 0 and 1, "
                "such as 0.01."
            )
        self.false_positive_rate = false_positive_rate

    def prepare_measurement(
        self, data_sample: Mapping[str, Any], position: int
    ) -> Callable[[], Any]:
        if "gt_sem_seg" not in data_sample:
            raise UserError(f"{data_sample.get('img_path')} has no labels. Calibration needs them.")
        maps = self._get_score_maps(data_sample)
        labels = self._get_labels(data_sample, maps)
        if "top_class" in data_sample:  # a tiled image has no logits
            confidence, predicted = data_sample["top_class"]
        else:
            probabilities = data_sample["seg_logits"]["data"].float().softmax(0)
            confidence, predicted = (tensor.cpu().numpy() for tensor in probabilities.max(0))
        return partial(self._measure_sample, maps, labels, confidence, predicted)

    @staticmethod
    def _measure_sample(
        maps: Mapping[str, np.ndarray],
        labels: np.ndarray,
        confidence: np.ndarray,
        predicted: np.ndarray,
    ) -> tuple[np.ndarray, dict[str, Sketch]]:
        valid = labels != VOID
        sketches = {name: Sketch.from_scores(scores[valid]) for name, scores in maps.items()}
        return compute_reliability_sums(confidence[valid], (predicted == labels)[valid]), sketches

    def compute_metrics(self, results: list[Any]) -> dict[str, float]:
        sums = np.sum([sample_sums for sample_sums, _ in results], axis=0)
        if not sums.any():
            raise UserError("Every label is void. Calibrate on a labeled split.")
        thresholds = {}
        for name in results[0][1]:
            sketch = Sketch.merge(sketches[name] for _, sketches in results)
            thresholds[name] = sketch.find_threshold(self.false_positive_rate)
        output_directory = get_output_directory(self.out_dir)
        if output_directory:
            output_directory = (
                output_directory if self.out_dir else output_directory / "calibration"
            )
            page = write_calibration(
                sums, thresholds, self.false_positive_rate, len(results), output_directory
            )
            print_log(f"The report is {output_directory / 'report.html'}\n{page.text()}", "current")
        return summarize_calibration(sums, thresholds, self.false_positive_rate)
