"""Running a checkpoint's OOD scores over a dataset, on the batched inference loop."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from mmengine import Config
from mmengine.dist import get_dist_info, is_main_process
from mmengine.runner import set_random_seed

from ...datasets.context import get_context, iterate_subdatasets
from ...datasets.image_loader import is_label_loader
from ...datasets.transforms.geometry import is_standard_transform
from ...datasets.transforms.loading import LoadLabel
from ...engine.data_validation import flatten_transforms
from ...evaluation.ood_metric import CalibrationMetric, ScoreMetric
from ...fileio.class_table import ClassTable
from ...fileio.masks import read_mask
from ...fileio.ood_reference import read_reference, write_reference
from ...models.uncertainty import UncertaintyModel
from ...utils.errors import UserError
from ...utils.progress import track_progress
from ..inference.loop import map_predictions
from ..inference.model import InferenceModel
from ..inference.pipeline import InferencePipeline
from ..inference.result import Prediction
from .reference_fit import fit_reference

_DATASET_LOCK = threading.Lock()  # a user's transform may keep state between calls


class DatasetImage(NamedTuple):
    """A dataset's fields of an image, and a function that returns its (H, W) labels or None."""

    fields: dict[str, Any]
    read_labels: Callable[[], np.ndarray | None]


def _list_images(dataset: Any) -> list[DatasetImage]:
    images = []
    for subdataset in iterate_subdatasets(dataset):
        context = get_context(subdataset)
        has_custom_labels = _may_change_labels(subdataset)
        for index in range(len(subdataset)):
            fields = context(subdataset.get_data_info(index))
            if has_custom_labels:
                read_labels = partial(_load_pipeline_labels, subdataset, index)
            else:
                read_labels = partial(_read_label_file, fields)
            images.append(DatasetImage(fields, read_labels))
    return images


def _may_change_labels(dataset: Any) -> bool:
    """Return whether the pipeline of `dataset` may give other labels than its class table does."""
    context = get_context(dataset)
    transforms = [
        transform
        for transform in flatten_transforms(dataset.pipeline.transforms)
        if transform is not context and transform is not context.loader.transform
    ]
    return not all(
        type(transform) is LoadLabel
        if is_label_loader(transform)
        else is_standard_transform(transform)
        for transform in transforms
    )


def _read_label_file(fields: dict[str, Any]) -> np.ndarray | None:
    path = fields.get("seg_map_path")
    return read_mask(Path(path), fields["class_table"]) if path else None


def _load_pipeline_labels(dataset: Any, index: int) -> np.ndarray | None:
    with _DATASET_LOCK:
        samples = dataset[index]["data_samples"]
    sample = samples[0] if isinstance(samples, list) else samples  # a list of views
    return sample.gt_sem_seg.data[0].numpy() if "gt_sem_seg" in sample else None


class Scorer:
    """A checkpoint as an `UncertaintyModel` on its device.

    Args:
        pipeline: the transform configs from an image file to the model's input.
        table: the classes that the checkpoint must match, if they are known.
        scores, calibration: as for `UncertaintyModel`. Call `read_reference` or `fit_reference`
            next if there is a calibration.
        batch_size, amp: as for `Predictor`.
    """

    def __init__(
        self,
        config: Config,
        checkpoint: str,
        pipeline: Sequence[dict[str, Any]],
        table: ClassTable | None,
        scores: Sequence[str],
        calibration: Path | None,
        batch_size: int,
        amp: bool,
    ) -> None:
        set_random_seed(**config.get("randomness") or {})  # some models are random at inference
        transforms = InferencePipeline(pipeline, allow_conditions=True)
        self._inference = InferenceModel(config, checkpoint, transforms, table, batch_size)
        self._inference.checkpoint.clear()
        segmentor = self._inference.segmentor
        self._model = UncertaintyModel(segmentor, scores, str(calibration) if calibration else None)
        self._inference.model = self._model
        self._weights = segmentor.state_dict()  # as loaded; `move_to_device` transforms them
        self._inference.move_to_device(amp=amp)

    def read_reference(self, directory: Path) -> None:
        """Load the reference of a calibration, which must belong to these weights."""
        self._model.reference = read_reference(directory, self._weights).to(self._inference.device)

    def fit_reference(self, dataset: Any, image_count: int, directory: Path) -> None:
        """Fit the reference on `image_count` images of `dataset`, and save it in `directory`."""
        self._model.reference = fit_reference(self._inference.segmentor, dataset, image_count)
        if is_main_process():
            write_reference(directory, self._model.reference, self._weights)

    def evaluate(self, dataset: Any, metric: ScoreMetric) -> dict[str, float]:
        """Return the results of `metric`. Every rank must call it; the ranks share the images."""
        images = _list_images(dataset)
        rank, world_size = get_dist_info()
        # MMEngine's metrics expect equally many results from each rank, and truncate the padding.
        positions = range(rank, len(images) + -len(images) % world_size, world_size)

        def load_image(position: int) -> dict[str, Any]:
            fields = images[position % len(images)].fields
            return self._inference.pipeline.loader.load(Path(fields["img_path"]), fields)

        def measure_image(position: int, prediction: Prediction) -> Any:
            fields, read_labels = images[position % len(images)]
            data_sample = fields | {"ood_scores": prediction.resize_scores()}
            if isinstance(metric, CalibrationMetric):
                data_sample["top_class"] = prediction.compute_confidence(1), prediction.classes
            labels = read_labels()
            if labels is not None:
                data_sample["gt_sem_seg"] = {"data": torch.from_numpy(labels)[None]}
            return metric.prepare_measurement(data_sample, position)()

        results = map_predictions(self._inference, positions, load_image, measure_image)
        for position, result in track_progress(results, "Scoring", len(positions)):
            if isinstance(result, UserError):
                path = images[position % len(images)].fields["img_path"]
                raise result if path in str(result) else UserError(f"{path}: {result}")
            metric.results.append(result)
        return metric.evaluate(len(images))
