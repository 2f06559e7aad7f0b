"""The inference result for one image. Shapes: K classes, and (H, W) is the image's size."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from mmseg.structures import SegDataSample
from torch import Tensor

from ...fileio.class_table import ClassTable
from ...fileio.pixel_format import PixelFormat
from ...functional.ood.curves import apply_threshold
from ...utils.errors import UserError
from ...visualization.overlays import draw_heatmap, draw_overlay

MAX_LOGITS = 1_000_000_000


def validate_logit_count(num_classes: int, shape: tuple[int, ...], fix: str) -> None:
    """Raise a `UserError` that ends in `fix` if float32 logits of `shape` would exceed 4 GB."""
    if num_classes * shape[0] * shape[1] > MAX_LOGITS:
        size = f"{num_classes} classes at {shape[1]} x {shape[0]} px"
        raise UserError(f"{size} exceed {MAX_LOGITS:,} logits. {fix}")


def convert_to_probabilities(logits: Tensor) -> Tensor:
    """Apply softmax to (K, H, W) `logits`. MMSeg has applied a sigmoid already if K is 1."""
    return logits.softmax(0) if len(logits) > 1 else torch.cat([1 - logits, logits])


def compute_argmax(sample: SegDataSample) -> Tensor:
    """Return the (H, W) uint8 `pred_sem_seg` of `sample`, or else the argmax of its CPU logits."""
    if "pred_sem_seg" in sample:
        return sample.pred_sem_seg.data[0].to(torch.uint8)
    logits = sample.seg_logits.data
    if logits.stride(0) == 1:  # channels-last
        return torch.from_numpy(logits.numpy().transpose(1, 2, 0).argmax(2).astype(np.uint8))
    return _reduce_argmax(iter(logits))


def _reduce_argmax(class_maps: Iterator[Tensor]) -> Tensor:
    """Return the uint8 index of the first of the (H, W) `class_maps` that has the maximum."""
    max_logits = next(class_maps).clone()
    indices = torch.zeros_like(max_logits, dtype=torch.uint8)
    for index, class_logits in enumerate(class_maps, 1):
        torch.maximum(indices, (class_logits > max_logits).view(torch.uint8) * index, out=indices)
        torch.maximum(max_logits, class_logits, out=max_logits)
    return indices


@dataclass(frozen=True, eq=False)
class Prediction:
    """NumPy arrays at the image's size. Each is computed on first access.

    Attributes:
        pixels: the image as the config's loader decoded it, (H, W) or (H, W, C).
        pixel_format: the format of `pixels`.
        table: the classes, with their `names` and `palette`.
        sample: the model's output, at the size of the network's input.
        channel_count: the number of logits per pixel.
        threshold: the uncertainty above which a pixel is anomalous.
    """

    pixels: np.ndarray = field(repr=False)
    pixel_format: PixelFormat = field(repr=False)
    table: ClassTable
    sample: SegDataSample = field(repr=False)
    channel_count: int
    align_corners: bool
    threshold: float | None

    @cached_property
    def image(self) -> np.ndarray:
        """(H, W, 3) uint8 RGB: `pixels`, converted for display."""
        return self.pixel_format.to_rgb(self.pixels)

    @cached_property
    def classes(self) -> np.ndarray:
        """(H, W) uint8 indices into `table.names`, and 255 for a spare class of the head."""
        indices = self._compute_argmax()
        if self.channel_count > len(self.table):
            return self.table.mask_unnamed_classes(indices)
        return indices

    def _compute_argmax(self) -> np.ndarray:
        if self._has_image_size():
            return compute_argmax(self.sample).cpu().numpy()
        return _reduce_argmax(self._iterate_resized_logits()).cpu().numpy()

    @cached_property
    def mask(self) -> np.ndarray:
        """(H, W) ids as in the dataset's labels: uint8, or uint16 where an id needs it."""
        return self.table.encode_mask(self.classes)

    @cached_property
    def probabilities(self) -> np.ndarray:
        """(K, H, W) float32. Spare classes of the head follow the named ones."""
        validate_logit_count(len(self.table), self.pixels.shape, "Omit the probabilities.")
        logits = self._resize_to_image(self.sample.seg_logits.data)
        return convert_to_probabilities(logits).contiguous().cpu().numpy()

    def resize_scores(self) -> dict[str, Tensor]:
        """Return the (H, W) float32 map of each OOD score by name, on the model's device."""
        maps = self.sample.ood_scores.items()
        return {name: self._resize_to_image(scores[None])[0] for name, scores in maps}

    def compute_confidence(self, stride: int) -> np.ndarray:
        """Return the largest class probability at every `stride`th row and column."""
        if "seg_logits" not in self.sample:  # a tiled image
            return self.sample.confidence[::stride, ::stride].numpy()
        if self._has_image_size():
            sampled = self.sample.seg_logits.data[:, ::stride, ::stride].float()
        else:
            class_maps = self._iterate_resized_logits()
            sampled = torch.stack([logits[::stride, ::stride].clone() for logits in class_maps])
        return convert_to_probabilities(sampled).amax(0).cpu().numpy()

    @cached_property
    def uncertainty(self) -> np.ndarray:
        """(H, W) float32. Higher values mean greater uncertainty."""
        if "ood_scores" not in self.sample:
            raise UserError("No uncertainty was computed. Pass uncertainty=True to the Predictor.")
        (scores,) = self.resize_scores().values()
        return scores.cpu().numpy()

    @cached_property
    def anomalies(self) -> np.ndarray:
        """(H, W) bool: where the uncertainty is above the calibration's threshold."""
        if self.threshold is None:
            raise UserError("Anomalies need a threshold. Pass calibration=DIR to the Predictor.")
        return apply_threshold(self.uncertainty, self.threshold)

    @cached_property
    def overlay(self) -> np.ndarray:
        """(H, W, 3) uint8 RGB: the classes over the image, and any anomalies outlined."""
        anomalies = None if self.threshold is None else self.anomalies
        return draw_overlay(self.image, self.classes, self.table, anomalies)

    @cached_property
    def heat_map(self) -> np.ndarray:
        """(H, W, 3) uint8 RGB: the uncertainty over the image."""
        return draw_heatmap(self.image, self.uncertainty)

    def _has_image_size(self) -> bool:
        maps = self.sample.seg_logits if "seg_logits" in self.sample else self.sample.pred_sem_seg
        return maps.shape == self.pixels.shape[:2]

    def _iterate_resized_logits(self) -> Iterator[Tensor]:
        """Resize one class at a time, to avoid allocating (K, H, W) for a large image."""
        for class_logits in self.sample.seg_logits.data.contiguous().split(1):
            yield self._resize_to_image(class_logits)[0]

    def _resize_to_image(self, maps: Tensor) -> Tensor:
        batch = maps[None].float()
        size = self.pixels.shape[:2]
        return F.interpolate(batch, size, mode="bilinear", align_corners=self.align_corners)[0]
