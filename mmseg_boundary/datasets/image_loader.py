"""A pipeline's own image loading transform, as a function from a path to an array."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from mmcv.transforms import LoadImageFromFile
from mmseg.registry import TRANSFORMS
from PIL import Image

from ..fileio.images import ImageReader, read_image
from ..fileio.pixel_format import BGR, ChannelOrder, PixelFormat
from ..utils.errors import UserError

_LABEL_LOADER_NAME = re.compile(r"Load\w*(Annotation|Label|Mask|SegMap)")
_PROBE_COLORS = np.array([[(230, 120, 20), (40, 200, 90)], [(0, 0, 0), (255, 255, 255)]], np.uint8)
_PROBE_SUFFIXES = ".png", ".tif", ".jpg"
_PROBE_TOLERANCE = 2  # 8-bit levels, for JPEG and for the rounding of grayscale conversions


def get_type_names(transform: Any) -> list[str]:
    """Return the class name of a transform, or of its config, and then those of its bases."""
    transform_type = transform["type"] if isinstance(transform, Mapping) else type(transform)
    if isinstance(transform_type, str):
        transform_type = TRANSFORMS.get(transform_type) or transform_type
    if isinstance(transform_type, type):
        return [base.__name__ for base in transform_type.__mro__]
    return [getattr(transform_type, "__name__", str(transform_type))]


def is_label_loader(transform: Any) -> bool:
    """Return whether a transform, or its config, loads labels and no image."""
    names = get_type_names(transform)
    return any(_LABEL_LOADER_NAME.match(name) and "Image" not in name for name in names)


class ImageLoader(ImageReader):
    """Decode files as validation does.

    Args:
        transform: the transform that sets `results["img"]` from `results["img_path"]`.
    """

    def __init__(self, transform: Callable[[dict[str, Any]], Any]) -> None:
        self.transform = transform
        self.name = type(transform).__name__
        self.is_default = self.name == "LoadFrame" or _has_default_options(transform)
        if not self.is_default and not _decodes_8_bit_color(transform):
            options = getattr(transform, "__dict__", {}).items()
            scalars = {key: value for key, value in options if isinstance(value, str | int | float)}
            self.cache_key = f"{self.name}({sorted(scalars.items())})"

    @classmethod
    def from_pipeline(cls, pipeline: Iterable[Any]) -> ImageLoader:
        """Use the first transform that loads no labels. `pipeline` has configs or transforms."""
        for transform in pipeline:
            if is_label_loader(transform) or get_type_names(transform)[0] == "DatasetContext":
                continue
            if isinstance(transform, Mapping):
                transform = TRANSFORMS.build(dict(transform))
            return cls(transform)
        return cls(LoadImageFromFile())

    @classmethod
    def from_dataset(cls, dataset: Any) -> ImageLoader:
        """Use the loader of a built dataset that is not a wrapper."""
        return cls.from_pipeline(dataset.pipeline.transforms)

    @cached_property
    def pixel_format(self) -> PixelFormat:
        """The format of the arrays that `read` returns, measured on a file of known colors."""
        if self.is_default:
            return BGR
        probe = _PROBE_COLORS.repeat(16, axis=0).repeat(16, axis=1)
        with tempfile.TemporaryDirectory() as directory:
            for suffix in _PROBE_SUFFIXES:
                path = Path(directory, f"probe{suffix}")
                options: dict[str, Any] = {"quality": 100, "subsampling": 0}
                Image.fromarray(probe).save(path, **(options if suffix == ".jpg" else {}))
                with suppress(UserError):
                    return _match_pixel_format(probe, self.read(path))
        return PixelFormat("other")

    def read(self, path: Path) -> np.ndarray:
        return self.load(path)["img"]

    def load(self, path: Path, fields: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Return the pipeline's `results` after the loader has run on `path`.

        Args:
            path: the image file.
            fields: the sample's other `results`, if it belongs to a dataset.
        """
        fields = {**(fields or {}), "img_path": str(path), "seg_fields": []}
        if self.is_default:  # the same pixels from a faster PNG decoder, with a size limit
            image = read_image(path)
            return fields | build_results(cv2.cvtColor(image, cv2.COLOR_RGB2BGR, dst=image), path)
        try:
            results = self.transform(fields)
            return build_results(results["img"], path) | results
        except Exception as error:  # a user's loader can raise anything
            raise UserError(
                f"The config's {self.name} cannot decode {path} ({type(error).__name__}: {error}). "
                "Save the file in the format of the training images."
            ) from error


def build_results(pixels: np.ndarray, path: Path | None = None) -> dict[str, Any]:
    """Return the `results` of a loader that has decoded `pixels`."""
    shape = pixels.shape[:2]
    results = {"img": pixels, "img_shape": shape, "ori_shape": shape, "seg_fields": []}
    return results | ({"img_path": str(path)} if path else {})


def get_image_reader(results: dict[str, Any]) -> ImageReader:
    """Return the loader that the pipeline's `DatasetContext` passed on, or MMSeg's default."""
    return results.get("image_loader") or ImageLoader(LoadImageFromFile())


def _decodes_8_bit_color(transform: Any) -> bool:
    if type(transform) is not LoadImageFromFile:
        return False
    return transform.color_type == "color" and transform.imdecode_backend != "tifffile"


def _has_default_options(transform: Any) -> bool:
    if not _decodes_8_bit_color(transform):
        return False
    return transform.imdecode_backend == "cv2" and not transform.to_float32


def _match_pixel_format(probe: np.ndarray, pixels: np.ndarray) -> PixelFormat:
    """Find the format in which the RGB array `probe` equals the loader's `pixels`."""
    orders: tuple[ChannelOrder, ...] = ("bgr", "rgb", "gray")
    actual = np.atleast_3d(pixels).astype(np.float64)
    for white_level in (255, 1) if pixels.dtype.kind == "f" else (255,):
        for order in orders:
            candidate = PixelFormat(order, pixels.dtype.name, white_level)
            expected = np.atleast_3d(candidate.from_rgb(probe))
            tolerance = _PROBE_TOLERANCE * white_level / 255
            if expected.shape == actual.shape and np.abs(expected - actual).max() <= tolerance:
                return candidate
    return PixelFormat("other", pixels.dtype.name)
