"""Teacher models, which map an RGB image and prompts to mask logits.

Shapes: N prompts, M candidate masks for each, (h, w) the model's mask size, (H, W) the image size.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..utils.errors import UserError, import_optional
from .encoders import DINO_MODEL_TYPES, DinoEncoder
from .hub import load_pretrained
from .sam_encoder import encode_unpadded
from .settings import TeacherSettings


class Teacher(ABC):
    """Call `set_image`, then prompt any number of times, in the image's pixel coordinates."""

    #: True if the model pads the image to a square, and False if it stretches it.
    pads_to_square = False

    def __init__(self, device: str) -> None:
        self.device = device
        self.shape = (0, 0)
        self.padded_shape = (0, 0)

    def set_image(self, image: np.ndarray) -> None:
        """Encode the (H, W, 3) uint8 RGB `image` for the prompts that follow."""
        self.shape = (image.shape[0], image.shape[1])
        max_size = max(self.shape)
        self.padded_shape = (max_size, max_size) if self.pads_to_square else self.shape
        self.encode(image)

    def set_input_size(self, input_size: int) -> None:
        """Resize images to squares of `input_size` px, which is cheaper than the default 1,024."""
        raise UserError("Only SAM 2 supports another input size. Use it, or set side=None.")

    @abstractmethod
    def encode(self, image: np.ndarray) -> None:
        """Run the image encoder on an (H, W, 3) uint8 RGB image, and keep its features."""

    @torch.no_grad()
    def extract_features(self, image: np.ndarray, grid_size: int) -> Tensor:
        """Return the encoder's (grid_size, grid_size, C) features of `image`, without padding."""
        self.set_image(image)
        features, input_size = self.get_embedding()
        fractions = np.divide(self.shape, self.padded_shape)
        rows, columns = np.rint(input_size * fractions).astype(int).clip(min=1)
        return F.adaptive_avg_pool2d(features[:, :rows, :columns], grid_size).permute(1, 2, 0).cpu()

    def get_embedding(self) -> tuple[Tensor, int]:
        """Return the coarsest (C, h, w) features, and the feature size of a full square input."""
        raise UserError(f"{type(self).__name__} gives no features. Choose a SAM that takes boxes.")

    def from_boxes(self, boxes: Tensor) -> Tensor:
        """Map (N, 4) `boxes` (x0, y0, x1, y1) to (N, h, w) logits."""
        raise UserError(f"{type(self).__name__} takes no boxes. Choose another prompt.")

    def from_points(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Map (N, 2) `points` (x, y) to (N, M, h, w) logits and their (N, M) predicted IoU."""
        raise UserError(f"{type(self).__name__} takes no points. Choose another prompt.")

    def from_text(self, text: str) -> tuple[Tensor, Tensor]:
        """Map the noun phrase `text` to (M, h, w) instance logits and their (M,) scores."""
        raise UserError("Only SAM 3 takes text. Set the teacher's model to facebook/sam3.")

    def resize_to_image(self, logits: Tensor) -> Tensor:
        """Resize (h, w) `logits` to (H, W), without the padding."""
        resized = F.interpolate(logits[None, None], self.padded_shape, mode="bilinear")
        return resized[0, 0, : self.shape[0], : self.shape[1]]

    def scale_coordinates(self, coordinates: Tensor, input_size: int) -> Tensor:
        """Scale rows of (x, y) pairs from image pixels to those of a square of `input_size` px."""
        scale = torch.tensor([input_size / self.padded_shape[1], input_size / self.padded_shape[0]])
        return (coordinates * scale.repeat(coordinates.shape[1] // 2)).to(self.device)


class TransformersSam(Teacher):
    """SAM, SAM 2, or the promptable half of SAM 3, from a transformers checkpoint."""

    def __init__(self, name: str, revision: str | None, device: str) -> None:
        super().__init__(device)
        self.model = load_pretrained("AutoModelForMaskGeneration", name, revision).to(device)
        self.processor = load_pretrained("AutoImageProcessor", name, revision)
        self.pads_to_square = bool(getattr(self.processor, "do_pad", False))
        self.is_resizable = type(self.model).__name__ == "Sam2Model"

    def set_input_size(self, input_size: int) -> None:
        if not self.is_resizable:
            return super().set_input_size(input_size)
        if input_size < 32 or input_size % 32:
            raise UserError(
                f"The teacher has side={input_size}; expected a positive multiple of 32."
            )
        self.processor.size = {"height": input_size, "width": input_size}
        self.model.backbone_feature_sizes = [(input_size // stride,) * 2 for stride in (4, 8, 16)]
        self.model.prompt_encoder.input_image_size = input_size
        self.model.prompt_encoder.image_embedding_size = (input_size // 16,) * 2

    def encode(self, image: np.ndarray) -> None:
        pixels = _preprocess_image(self.processor, image).to(self.device)
        self.input_size = pixels.shape[-1]
        self.features = self.model.get_image_embeddings(pixels)

    def extract_features(self, image: np.ndarray, grid_size: int) -> Tensor:
        if self.is_resizable:
            self.set_input_size(16 * grid_size)
        return super().extract_features(image, grid_size)

    def get_embedding(self) -> tuple[Tensor, int]:
        coarsest = self.features if isinstance(self.features, Tensor) else self.features[-1]
        return coarsest[0], coarsest.shape[-1]

    def from_boxes(self, boxes: Tensor) -> Tensor:
        prompt = self.scale_coordinates(boxes, self.input_size)[None]
        output = self.model(
            image_embeddings=self.features, input_boxes=prompt, multimask_output=False
        )
        return output.pred_masks[0, :, 0]

    def from_points(self, points: Tensor) -> tuple[Tensor, Tensor]:
        prompt = self.scale_coordinates(points, self.input_size)[None, :, None]
        output = self.model(
            image_embeddings=self.features, input_points=prompt, multimask_output=True
        )
        return output.pred_masks[0], output.iou_scores[0]


class TransformersSam3(Teacher):
    """The text-prompted half of SAM 3."""

    def __init__(self, name: str, revision: str | None, device: str) -> None:
        super().__init__(device)
        if not load_pretrained("AutoConfig", name, revision).model_type.startswith("sam3"):
            raise UserError(f"{name} takes no text. Use facebook/sam3, or another prompt.")
        self.model = load_pretrained("Sam3Model", name, revision).to(device)
        self.processor = load_pretrained("Sam3Processor", name, revision)
        self.text_inputs: dict[str, dict[str, Any]] = {}

    def encode(self, image: np.ndarray) -> None:
        pixels = _preprocess_image(self.processor.image_processor, image)
        self.features = self.model.get_vision_features(pixels.to(self.model.device))

    def from_text(self, text: str) -> tuple[Tensor, Tensor]:
        if text not in self.text_inputs:
            tokens = self.processor(text=text, return_tensors="pt").to(self.model.device)
            self.text_inputs[text] = {
                "text_embeds": self.model.get_text_features(**tokens, return_dict=True),
                "attention_mask": tokens["attention_mask"],
            }
        output = self.model(vision_embeds=self.features, **self.text_inputs[text])
        return output.pred_masks[0], output.pred_logits[0].sigmoid() * output.presence_logits[
            0
        ].sigmoid()


class SegmentAnything(Teacher):
    """SAM from a `.pth` file, through the segment-anything package."""

    pads_to_square = True
    _PATCH_SIZE = 16
    _VARIANTS_BY_WIDTH: ClassVar = {768: "vit_b", 1024: "vit_l", 1280: "vit_h"}

    def __init__(self, path: Path, device: str) -> None:
        super().__init__(device)
        package = import_optional("segment_anything", "segment-anything")
        try:
            weights = torch.load(path, map_location="cpu", weights_only=True)
            size = self._VARIANTS_BY_WIDTH[weights["image_encoder.pos_embed"].shape[-1]]
        except Exception as error:
            raise UserError(
                f"{path} is not a segment-anything checkpoint ({error!r:.200}). Give a file such "
                "as sam_vit_b_01ec64.pth, or the name of a transformers checkpoint."
            ) from error
        self.model = package.sam_model_registry[size]()
        self.model.load_state_dict(weights)
        self.resize = package.SamPredictor(self.model.to(device).eval()).transform.apply_image
        self.input_size = self.model.image_encoder.img_size

    def encode(self, image: np.ndarray) -> None:
        pixels = torch.tensor(self.resize(image), device=self.device).permute(2, 0, 1)[None]
        height, width = (
            input_size + -input_size % self._PATCH_SIZE for input_size in pixels.shape[2:]
        )
        padded = self.model.preprocess(pixels)[..., :height, :width]
        self.features = encode_unpadded(self.model.image_encoder, padded)

    def get_embedding(self) -> tuple[Tensor, int]:
        return self.features[0], self.input_size // self._PATCH_SIZE

    def from_boxes(self, boxes: Tensor) -> Tensor:
        return self._decode(None, self.scale_coordinates(boxes, self.input_size))[0][:, 0]

    def from_points(self, points: Tensor) -> tuple[Tensor, Tensor]:
        coordinates = self.scale_coordinates(points, self.input_size)[:, None]
        return self._decode((coordinates, coordinates.new_ones(len(points), 1)), None)

    def _decode(
        self, points: tuple[Tensor, Tensor] | None, boxes: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        sparse, dense = self.model.prompt_encoder(points=points, boxes=boxes, masks=None)
        position = self.model.prompt_encoder.get_dense_pe()
        rows, columns = self.features.shape[2:]
        position = position[..., :rows, :columns]
        dense = dense[..., :rows, :columns]
        logits, predicted_iou = self.model.mask_decoder(
            self.features, position, sparse, dense, multimask_output=boxes is None
        )
        padding = (
            0,
            self.input_size // 4 - logits.shape[3],
            0,
            self.input_size // 4 - logits.shape[2],
        )
        return F.pad(logits, padding, mode="replicate"), predicted_iou


class Dino(Teacher):
    """DINOv2 or DINOv3, which gives features and takes no prompts."""

    def __init__(self, name: str, revision: str | None, device: str) -> None:
        super().__init__(device)
        model = load_pretrained("AutoModel", name, revision)
        self.encoder = DinoEncoder(model, [model.config.num_hidden_layers]).to(device)

    def encode(self, image: np.ndarray) -> None:
        self.image = torch.tensor(image, device=self.device).permute(2, 0, 1)[None].float()

    def extract_features(self, image: np.ndarray, grid_size: int) -> Tensor:
        self.set_image(image)
        cell_size = self.encoder.pixels_per_cell  # two patches
        size = grid_size * cell_size // 2
        pixels = F.interpolate(self.image, (size, size), mode="bicubic", antialias=True)
        (features,) = self.encoder(pixels, cell_size)
        return features[0].permute(1, 2, 0).cpu()


def _preprocess_image(processor: Any, image: np.ndarray) -> Tensor:
    batch = processor(images=image, input_data_format="channels_last", return_tensors="pt")
    return batch["pixel_values"]


def load_teacher(settings: TeacherSettings, device: str) -> Teacher | None:
    """Load the model that `settings` names. Return None for `prompt="labels"`."""
    if settings.prompt == "labels":
        return None
    if settings.model.endswith((".pth", ".pt")):
        return SegmentAnything(Path(settings.model).expanduser(), device)
    model_type = load_pretrained("AutoConfig", settings.model, settings.revision).model_type
    if model_type in DINO_MODEL_TYPES:
        return Dino(settings.model, settings.revision, device)
    backend = TransformersSam3 if settings.prompt == "text" else TransformersSam
    return backend(settings.model, settings.revision, device)
