"""Fitting the statistics that calibrated OOD scores need, on a model's training images."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from mmseg.models import BaseSegmentor
from mmseg.structures import SegDataSample
from torch import Tensor

from ...functional.labels import VOID
from ...functional.ood.detector import Detector, sample_descriptors
from ...functional.ood.moments import Moments
from ...functional.ood.multiband_negatives import paste_multiband_negatives
from ...functional.ood.negatives import LabeledImage
from ...functional.ood.novelty import Reference
from ...models.uncertainty import extract_features_and_logits
from ...utils.errors import UserError
from ...utils.progress import prefetch_in_thread, track_progress
from ...utils.sampling import select_evenly_spaced
from ..inference import tiling

_MIN_SCENES_PER_IMAGE = 3  # a scene is an image with pasted negatives
_MIN_SCENES = 32
_SAMPLED_PIXELS = 2**16  # in total, for any number of images
_MAX_DONORS = 16


@torch.no_grad()
def fit_reference(segmentor: BaseSegmentor, dataset: Any, max_samples: int) -> Reference:
    """Fit the OOD reference, deterministically, with about four forward passes per image.

    Args:
        segmentor: the trained model, which is set to eval mode.
        dataset: labeled training images, with a test pipeline.
        max_samples: the number of evenly spaced images to use.
    """
    segmentor.eval()
    rng = np.random.default_rng(0)
    generator = torch.Generator().manual_seed(0)
    indices = select_evenly_spaced(range(len(dataset)), max_samples)
    scenes_per_image = max(_MIN_SCENES_PER_IMAGE, _MIN_SCENES // len(indices))
    pixels_per_scene = max(_SAMPLED_PIXELS // (scenes_per_image * len(indices)), 3)

    feature_moments = Moments(segmentor.out_channels)
    logit_moments = Moments(segmentor.out_channels)
    donors: deque[LabeledImage] = deque(maxlen=_MAX_DONORS)
    examples = []

    def iterate_scenes() -> Iterator[tuple[LabeledImage, list[LabeledImage]]]:
        """Yield each labeled image, with the scenes that are made from it."""
        for index in rng.permutation(indices).tolist():
            sample = _crop_sample(dataset[index], segmentor.test_cfg, rng)
            if (sample[1] != VOID).any():
                donors.append(sample)
                scenes = range(scenes_per_image)
                yield sample, [paste_multiband_negatives(sample, donors, rng) for _ in scenes]

    prefetched = prefetch_in_thread(iterate_scenes())
    for sample, scenes in track_progress(prefetched, "Fitting", len(indices)):
        stages, logits, labels = _run_segmentor(segmentor, sample)
        feature_moments.add_features(stages[-2], labels)
        max_logits, predictions = logits.max(1)
        logit_moments.add(max_logits[..., None], predictions.masked_fill(labels == VOID, VOID))
        for scene in scenes:
            outputs = _run_segmentor(segmentor, scene)
            examples.append(sample_descriptors(*outputs, pixels_per_scene, generator))
    if not feature_moments.counts.any():
        raise UserError(
            f"The labels of all {len(indices)} training images are void. Increase --frames."
        )
    descriptors, is_negative = map(torch.cat, zip(*examples, strict=True))
    detector = Detector.fit(descriptors, is_negative, generator)
    reference = Reference.fit(feature_moments, logit_moments, detector).to(logits.device)

    cue_moments = Moments(1)
    for sample in donors:  # a random subset, enough for three means and stds
        stages, logits, labels = _run_segmentor(segmentor, sample)
        cue_moments.add(
            reference.compute_cues(stages, logits).movedim(1, -1), (labels == VOID) * VOID
        )
    return reference._replace(cue_scale=cue_moments.compute_mean_and_std()[:, 0].to(logits.device))


def _crop_sample(item: Mapping[str, Any], test_cfg: Any, rng: np.random.Generator) -> LabeledImage:
    """Return the image and labels of `item`: a random crop, if inference uses windows or tiles."""
    image = item["inputs"].movedim(0, -1).numpy()
    labels = item["data_samples"].gt_sem_seg.data[0].numpy().astype(np.uint8)
    labels = cv2.resize(labels, image.shape[1::-1], interpolation=cv2.INTER_NEAREST)
    size = test_cfg["crop_size"] if test_cfg and test_cfg.get("mode") == "slide" else labels.shape
    if size[0] * size[1] > tiling.MAX_UNTILED_PIXELS:
        size = tiling.MAX_TILE_SIZE, tiling.MAX_TILE_SIZE
    top, left = rng.integers(np.maximum(np.subtract(labels.shape, size), 0) + 1)
    window = np.s_[top : top + size[0], left : left + size[1]]
    return image[window], labels[window]


def _run_segmentor(
    segmentor: BaseSegmentor, sample: LabeledImage
) -> tuple[list[Tensor], Tensor, Tensor]:
    """Return the feature maps, the logits, and the labels padded like the image."""
    image, labels = (torch.from_numpy(np.ascontiguousarray(array)) for array in sample)
    batch = {"inputs": [image.movedim(-1, 0)], "data_samples": [SegDataSample()]}
    inputs = segmentor.data_preprocessor(batch, False)["inputs"]
    stages, logits = extract_features_and_logits(
        segmentor, inputs, [{"img_shape": inputs.shape[2:]}]
    )
    pad_bottom, pad_right = np.subtract(inputs.shape[2:], labels.shape).tolist()
    return (
        stages,
        logits,
        F.pad(labels, (0, pad_right, 0, pad_bottom), value=VOID)[None].to(inputs.device),
    )
