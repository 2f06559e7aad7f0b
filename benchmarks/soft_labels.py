"""Distillation of a teacher's saved class probabilities, for the arms of `benchmarks.tuning`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from mmcv.transforms import BaseTransform
from torch import Tensor, nn

from mmseg_boundary.datasets.context import Results
from mmseg_boundary.datasets.transforms.augment import AFTER_CROP
from mmseg_boundary.datasets.transforms.features import PackWithFeatures
from mmseg_boundary.datasets.transforms.loading import add_seg_field
from mmseg_boundary.functional.augment.window import Window
from mmseg_boundary.models.utils import DecoderFeatureRecorder

# isort: split
from mmseg.models import SegDataPreProcessor
from mmseg.registry import MODELS, TRANSFORMS
from mmseg.structures import SegDataSample

_KEY = "soft_labels"
_MIN_PROBABILITY = 1e-4


@TRANSFORMS.register_module()
class LoadSoftLabels(BaseTransform):
    """Load `predict`'s probabilities, directly before `ResizeCrop`. Pasted pixels are one-hot."""

    defers_work = True

    def __init__(self, directory: str) -> None:
        self.directory = Path(directory)

    def transform(self, results: Results) -> Results:
        path = self.directory / f"{Path(results['img_path']).stem}.npy"
        add_crop = partial(self._add_crop, np.load(path, mmap_mode="r"), results["pasted"])
        results.setdefault(AFTER_CROP, []).append(add_crop)
        return results

    @staticmethod
    def _add_crop(values: np.ndarray, pasted: np.ndarray, results: Results, window: Window) -> None:
        rows, columns = window.get_source_indices(pasted.shape)
        crop = values.take(rows, 1).take(columns, 2).transpose(1, 2, 0).astype(np.float32)
        is_pasted = window.crop_nearest(pasted)
        crop[is_pasted] = results["gt_seg_map"][is_pasted, None] == np.arange(len(values))
        add_seg_field(results, _KEY, crop)


@TRANSFORMS.register_module()
class PackWithSoftLabels(PackWithFeatures):
    """Gives the sample its (K, H, W) `soft_labels`."""

    def transform(self, results: Results) -> Results:
        packed = super().transform(results)
        packed["data_samples"].soft_labels = torch.from_numpy(results[_KEY].copy()).movedim(2, 0)
        return packed


@MODELS.register_module()
class CutMixPreprocessor(SegDataPreProcessor):
    """Swaps a box between the first two crops of a batch, with their labels and soft labels."""

    def forward(self, data: dict[str, Any], training: bool = False) -> dict[str, Any]:
        batch = super().forward(data, training)
        if training:
            images = batch["inputs"]
            sizes = (torch.empty(2).uniform_(0.3, 0.7) * torch.tensor(images.shape[2:])).int()
            starts = (torch.rand(2) * (torch.tensor(images.shape[2:]) - sizes)).int()
            box = (..., *map(slice, starts.tolist(), (starts + sizes).tolist()))
            maps = [
                (image, sample.gt_sem_seg.data, sample.soft_labels)
                for image, sample in zip(images[:2], batch["data_samples"], strict=False)
            ]
            for first, second in zip(*maps, strict=True):
                first[box], second[box] = second[box].clone(), first[box].clone()
        return batch


class _LogitRecorder(DecoderFeatureRecorder):
    """Records the output of the classifier in place of its input."""

    def register_hook(self, decode_head: nn.Module) -> None:
        decode_head.conv_seg.register_forward_hook(
            lambda layer, _, logits: self._record_features(layer, (logits,))
        )


@MODELS.register_module()
class SoftLabelHead(nn.Module):
    """The KL divergence from the soft labels: over classes (Hinton et al.) and over positions (Shu
    et al., channel-wise distillation). Void pixels count too.
    """

    def __init__(
        self, pixel_weight: float = 1.0, channel_weight: float = 1.0, temperature: float = 2.0
    ) -> None:
        super().__init__()
        self.weights = pixel_weight, channel_weight
        self.temperature = temperature
        self.recorder = _LogitRecorder(0, "SoftLabelHead", "")

    def loss(
        self, inputs: Sequence[Tensor], samples: Sequence[SegDataSample], train_cfg: Any = None
    ) -> dict[str, Tensor]:
        logits = self.recorder.pop_features().float()
        targets = torch.stack([sample.soft_labels for sample in samples])
        targets = F.adaptive_avg_pool2d(targets, logits.shape[2:]).clamp(min=_MIN_PROBABILITY).log()
        # One row per class, so that a class which a crop lacks is not normalized within that crop
        student, teacher = (
            values.log_softmax(1).transpose(0, 1).flatten(1) / self.temperature
            for values in (logits, targets)
        )
        losses = {}
        for dim, name in enumerate(("loss_soft_pixels", "loss_soft_channels")):
            divergence = F.kl_div(
                student.log_softmax(dim),
                teacher.log_softmax(dim),
                reduction="none",
                log_target=True,
            )
            losses[name] = self.weights[dim] * self.temperature**2 * divergence.sum(dim).mean()
        return losses
