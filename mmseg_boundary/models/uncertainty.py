"""A wrapper that adds anomaly scores to the predictions of any segmentor."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.model import BaseTTAModel
from mmengine.structures import PixelData
from mmseg.models import BaseSegmentor
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample
from torch import Tensor, nn

from ..fileio.ood_reference import read_reference
from ..functional.dirichlet import compute_entropy, merge_views
from ..functional.ood.logit_scores import LOGIT_SCORES, compute_standardized_max_logit
from ..functional.ood.novelty import MAPS, Reference
from ..utils.errors import UserError
from ..utils.formatting import format_truncated_list
from .decode_heads.evidential_head import EvidentialHead

CALIBRATED_SCORES = (*MAPS, "standardised_max_logit")
SCORES = (MAPS[0], *LOGIT_SCORES, "standardised_max_logit", *MAPS[1:], "mc_dropout")

Views = Sequence[tuple[Tensor, SegDataSample]]  # of one image


def _list_shapes(views: Views) -> list[Any]:
    # A decode head resizes a whole batch to the shapes of its first data sample.
    return [
        (image.shape, sample.get("img_shape"), sample.get("pad_shape")) for image, sample in views
    ]


def extract_features_and_logits(
    segmentor: BaseSegmentor, inputs: Tensor, batch_img_metas: list[dict[str, Any]]
) -> tuple[list[Tensor], Tensor]:
    """Return the backbone's last two to four feature maps and the logits, from one forward pass."""
    captured: list[Any] = []
    backbone = getattr(segmentor, "backbone", nn.Identity())
    with backbone.register_forward_hook(lambda _, __, output: captured.append(output)):
        logits = segmentor.encode_decode(inputs, batch_img_metas)
    outputs = captured[0] if captured else []
    if isinstance(outputs, Tensor):
        outputs = [outputs]
    stages = [x.float() for x in outputs[-4:] if isinstance(x, Tensor) and x.ndim == 4]
    if not stages:
        raise UserError(
            f"This {type(segmentor).__name__} has no backbone that outputs feature maps, so it "
            f"cannot be calibrated. Choose scores from: {format_truncated_list(LOGIT_SCORES)}."
        )
    return stages if len(stages) > 1 else stages * 2, logits


@MODELS.register_module()
class UncertaintyModel(BaseTTAModel):
    """Adds `ood_scores` to each prediction: an (H, W) map per score, the primary one first.

    It takes plain batches and those of a `tta_pipeline`. Scores are computed at the network's
    input size, and are then resized to the original image size.

    Args:
        module: the segmentor or its config.
        scores: names from `SCORES`. By default, all that need only one forward pass.
        calibration: the directory that `mmseg-boundary calibrate` wrote for these weights.
        dropout_passes: the extra passes for `mc_dropout`, the entropy of their mean prediction.
    """

    def __init__(
        self,
        module: dict[str, Any] | nn.Module,
        scores: Sequence[str] = (),
        calibration: str | None = None,
        dropout_passes: int = 8,
        **kwargs: Any,
    ) -> None:
        super().__init__(module, **kwargs)
        if self.module.out_channels < 2:
            raise UserError("Anomaly scores need a logit for each class, not out_channels=1.")
        is_evidential = any(
            isinstance(submodule, EvidentialHead) for submodule in self.module.modules()
        )
        self.dropouts = [
            submodule
            for name, submodule in self.module.named_modules()
            if isinstance(submodule, nn.modules.dropout._DropoutNd) and submodule.p
            if not name.startswith("auxiliary_head")
        ]
        unmet_requirements: dict[str, str] = {}
        if not calibration:
            unmet_requirements.update(dict.fromkeys(CALIBRATED_SCORES, "a calibration"))
        if not is_evidential:
            unmet_requirements["vacuity"] = "an EvidentialHead"
        if not self.dropouts:
            unmet_requirements["mc_dropout"] = "a model with dropout"
        available = [name for name in SCORES if name not in unmet_requirements]
        requested = [scores] if isinstance(scores, str) else list(dict.fromkeys(scores))
        for name in set(requested) - set(available):
            problem = (
                f"needs {unmet_requirements[name]}" if name in unmet_requirements else "is unknown"
            )
            raise UserError(
                f"The score {name!r} {problem}. "
                f"Choose from: {format_truncated_list(available, 20)}."
            )
        self.scores = requested or [name for name in available if name != "mc_dropout"]
        self.calibration = calibration
        self.dropout_passes = dropout_passes
        self.reference: Reference | None = None

    def keep_primary_score(self) -> str:
        """Disable all scores except the primary one, and return its name."""
        del self.scores[1:]
        return self.scores[0]

    @torch.no_grad()
    def test_step(self, data: dict[str, Any]) -> list[SegDataSample]:
        if self.calibration and self.reference is None:  # the checkpoint is loaded here
            self.reference = read_reference(Path(self.calibration), self.module.state_dict())
        batches = list(zip(data["inputs"], data["data_samples"], strict=True))
        if isinstance(data["inputs"][0], Tensor) and data["inputs"][0].ndim == 3:
            batches = [(data["inputs"], data["data_samples"])]
        views_by_image = zip(*(zip(*batch, strict=True) for batch in batches), strict=True)
        return self.merge_preds(list(views_by_image))

    def merge_preds(self, views_by_image: list[Any]) -> list[SegDataSample]:
        """Predict each image from its views. A view is an (input tensor, data sample) pair."""
        samples: list[SegDataSample] = []
        for _, group in groupby(views_by_image, _list_shapes):
            batch = list(group)
            samples += map(self._build_sample, batch, self._forward_views(batch))
        return samples

    def _build_sample(self, views: Views, outputs: Sequence[Tensor]) -> SegDataSample:
        num_classes = self.module.out_channels
        logits = merge_views([output[:num_classes] for output in outputs])
        scores = {name: LOGIT_SCORES[name](logits) for name in self.scores if name in LOGIT_SCORES}
        if self.reference:
            maps = torch.stack([output[num_classes:] for output in outputs]).mean(0)
            scores |= zip(MAPS, maps, strict=True)
            scale = self.reference.logit_scale
            scores["standardised_max_logit"] = compute_standardized_max_logit(logits, scale)
        if "mc_dropout" in self.scores:
            with self._enable_dropout():
                passes = (self._forward_views([views])[0] for _ in range(self.dropout_passes))
                probabilities = (
                    output[:num_classes].softmax(0) for results in passes for output in results
                )
                total = sum(probabilities, torch.zeros_like(logits))
            scores["mc_dropout"] = compute_entropy(total / (self.dropout_passes * len(views)))

        sample = views[0][1].new()
        stack = torch.cat([logits, torch.stack([scores[name] for name in self.scores])])
        stack = F.interpolate(
            stack[None], sample.ori_shape, mode="bilinear", align_corners=self.module.align_corners
        )[0]
        sample.seg_logits = PixelData(data=stack[:num_classes])
        sample.pred_sem_seg = PixelData(data=stack[:num_classes].max(0, keepdim=True).indices)
        sample.ood_scores = dict(zip(self.scores, stack[num_classes:], strict=True))
        return sample

    def _forward_views(self, batch: Sequence[Views]) -> list[tuple[Tensor, ...]]:
        """Return the logits and `MAPS` by image and view, unflipped, at the largest view's size."""
        segmentor = self.module
        reference = self.reference
        if reference:
            # As extra channels, the maps pass through upstream's sliding, unpadding and unflipping.
            def encode_decode(inputs: Tensor, batch_img_metas: list[dict[str, Any]]) -> Tensor:
                stages, logits = extract_features_and_logits(self.module, inputs, batch_img_metas)
                return torch.cat([logits, reference.compute_maps(stages, logits)], 1)

            segmentor = copy.copy(segmentor)
            segmentor.encode_decode = encode_decode
            segmentor.out_channels += len(MAPS)
        size = max(tuple(image.shape[1:]) for image, _ in batch[0])
        outputs = []
        for view in zip(*batch, strict=True):
            samples = [SegDataSample(metainfo=x.metainfo | {"ori_shape": size}) for _, x in view]
            images = [image for image, _ in view]
            results = segmentor.test_step({"inputs": images, "data_samples": samples})
            outputs.append([result.seg_logits.data.float() for result in results])
        return list(zip(*outputs, strict=True))

    @contextmanager
    def _enable_dropout(self) -> Iterator[None]:
        """Enable dropout with a fixed seed, so results do not depend on rank or sample order."""
        device = next(self.parameters()).device
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(0)
            nn.ModuleList(self.dropouts).train()
            try:
                yield
            finally:
                nn.ModuleList(self.dropouts).eval()
