"""Frozen image encoders, whose feature maps are aligned on one grid of square cells.

Each encoder resizes its input so that a cell covers a whole number of tokens in every feature map.
A crop that is aligned with the cells is therefore a slice of each map.

Shapes: N images, (R, C) rows and columns of cells, D channels, S tokens along the side of a cell.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..utils.errors import UserError
from .hub import load_pretrained

_IMAGENET_MEAN = (123.675, 116.28, 103.53)
_IMAGENET_STD = (58.395, 57.12, 57.375)
DINO_MODEL_TYPES = ("dinov2", "dinov2_with_registers", "dinov3_vit")
_SAM2_MODEL_TYPES = ("sam2", "sam2_video")


class FrozenEncoder(nn.Module):
    """Maps (N, 3, H, W) RGB from 0 to 255 to a list of (N, D, S R, S C) float16 feature maps.

    The weights are non-persistent buffers, so optimizers and checkpoints do not contain them.

    Attributes:
        channels: D of each feature map.
        tokens_per_cell: S of each feature map.
        digest: SHA-256 of the weights and of the selected layers.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        network: nn.Module,
        pixels_per_cell: int,
        channels: Sequence[int],
        tokens_per_cell: Sequence[int],
        layers: Sequence[int] = (),
    ) -> None:
        super().__init__()
        self.pixels_per_cell = pixels_per_cell
        self.channels = list(channels)
        self.tokens_per_cell = list(tokens_per_cell)
        self.layers = list(layers)
        self.digest = _compute_digest(network, self.layers)
        self.network: Any = _convert_parameters_to_buffers(network).eval()
        for name, values in (("mean", _IMAGENET_MEAN), ("std", _IMAGENET_STD)):
            self.register_buffer(name, torch.tensor(values).view(3, 1, 1), persistent=False)

    def train(self, mode: bool = True) -> FrozenEncoder:
        """Stay in evaluation mode: DINOv3 randomizes its position embedding in training mode."""
        return super().train(False)

    @torch.no_grad()
    def forward(self, images: Tensor, cell_size: int) -> list[Tensor]:
        """Encode `images`, whose height and width are multiples of `cell_size`."""
        size = [length // cell_size * self.pixels_per_cell for length in images.shape[2:]]
        pixels = F.interpolate((images - self.mean) / self.std, size, mode="bicubic")
        return [tokens.permute(0, 3, 1, 2).half() for tokens in self.extract_tokens(pixels)]

    def extract_tokens(self, pixels: Tensor) -> list[Tensor]:
        """Return layer-normalized (N, S R, S C, D) maps of normalized and resized `pixels`."""
        raise NotImplementedError


class DinoEncoder(FrozenEncoder):
    """The patch tokens of DINOv2 or DINOv3 after each of `layers`, which count from 1."""

    def __init__(self, model: Any, layers: Sequence[int] | None) -> None:
        config = model.config
        depth = config.num_hidden_layers
        layers = layers or sorted({-(-depth * quarter // 4) for quarter in (1, 2, 3, 4)})
        if not all(1 <= layer <= depth for layer in layers):
            raise UserError(f"{config.name_or_path} has layers 1-{depth}; got layers={layers}.")
        count = len(layers)
        super().__init__(
            model, 2 * config.patch_size, [config.hidden_size] * count, [2] * count, layers
        )

    def extract_tokens(self, pixels: Tensor) -> list[Tensor]:
        rows, columns = (length // self.network.config.patch_size for length in pixels.shape[2:])
        states = self.network(pixel_values=pixels, output_hidden_states=True).hidden_states
        norm = getattr(self.network, "layernorm", None) or self.network.norm
        # The class token and any register tokens precede the patch tokens.
        first_patch = 1 + getattr(self.network.config, "num_register_tokens", 0)
        patches = [norm(states[layer][:, first_patch:]) for layer in self.layers]
        return [tokens.reshape(-1, rows, columns, self.channels[0]) for tokens in patches]


class Sam2Encoder(FrozenEncoder):
    """The four stages of SAM 2's Hiera backbone."""

    def __init__(self, model: Any) -> None:
        backbone = model.vision_encoder.backbone
        super().__init__(backbone, 32, backbone.config.embed_dim_per_stage, [8, 4, 2, 1])

    def extract_tokens(self, pixels: Tensor) -> list[Tensor]:
        stages = self.network(pixel_values=pixels).intermediate_hidden_states
        pairs = zip(stages, self.channels, strict=True)
        return [F.layer_norm(stage, [channels]) for stage, channels in pairs]


def load_encoder(
    name: str, layers: Sequence[int] | None = None, revision: str | None = None
) -> FrozenEncoder:
    """Load a DINOv2, DINOv3 or SAM 2 checkpoint of transformers.

    Args:
        name: a hub name or a directory.
        layers: the DINO layers to read. By default, the last of each quarter of the network.
        revision: a branch, tag or commit on the hub.
    """
    model_type = load_pretrained("AutoConfig", name, revision).model_type
    if model_type in DINO_MODEL_TYPES:
        return DinoEncoder(load_pretrained("AutoModel", name, revision), layers)
    if model_type not in _SAM2_MODEL_TYPES:
        expected = ", ".join(DINO_MODEL_TYPES + _SAM2_MODEL_TYPES)
        raise UserError(f"The encoder {name} has model_type {model_type!r}; expected {expected}.")
    if layers:
        raise UserError(f"The SAM 2 encoder {name} takes no `layers`; got {layers}. Remove it.")
    return Sam2Encoder(load_pretrained("Sam2Model", name, revision))


def _compute_digest(network: nn.Module, layers: Sequence[int]) -> str:
    """Hash the weights independently of their names and order, which transformers may change.

    They are rounded to float16 first, so that a half-precision copy has the same digest.
    """
    arrays = (weight.detach().half().contiguous().numpy() for weight in network.parameters())
    digests = sorted(hashlib.sha256(array.data).hexdigest() for array in arrays)
    return hashlib.sha256(repr([digests, list(layers)]).encode()).hexdigest()


def _convert_parameters_to_buffers(network: nn.Module) -> nn.Module:
    for module in network.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            delattr(module, name)
            module.register_buffer(name, parameter.detach(), persistent=False)
    return network
