"""A config's test pipeline without its labels: from an image file to the model's input."""

from __future__ import annotations

import copy
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from mmengine import Config
from mmengine.dataset import Compose

from ...datasets.image_loader import ImageLoader, get_type_names, is_label_loader
from ...datasets.transforms.geometry import (
    add_placeholder_labels,
    is_standard_transform,
    validate_geometry,
)
from ...engine.config import get_test_pipeline, get_tta_pipeline
from ...utils.errors import UserError

_CONDITION_TYPES = {"ApplyCondition", "RandomCondition"}
_SHARED_KEYS = "class_table", "image_loader"  # from a `DatasetContext`; they are not copied
# A user's transform may keep state between calls. The views of `TestTimeAug` are not thread-safe
# either: MMCV's `cache_randomness` stores the current `RandomFlip` instance in a class attribute.
_TRANSFORM_LOCK = threading.Lock()


class InferencePipeline:
    """Produces the same input tensor as validation does for the same file.

    Args:
        pipeline: the transform configs of a test pipeline or a `tta_pipeline`.
        allow_conditions: whether it may have transforms that degrade the images.

    Attributes:
        loader: the pipeline's image loader.
    """

    def __init__(self, pipeline: Sequence[dict[str, Any]], allow_conditions: bool = False) -> None:
        self._loader_config, *self._transform_configs = _remove_label_loaders(pipeline)
        for transform_config in self._transform_configs:
            name = get_type_names(transform_config)[0]
            if name in _CONDITION_TYPES and not allow_conditions:
                raise UserError(
                    f"The test pipeline has {name}, which degrades its images, and inference "
                    "needs clean ones. Remove that transform."
                )
        self.loader = ImageLoader.from_pipeline([self._loader_config])
        self._transforms = Compose(copy.deepcopy(self._transform_configs)).transforms
        self._has_custom_transforms = not all(map(is_standard_transform, self._transforms))
        self._needs_lock = self._has_custom_transforms or self.has_transform("TestTimeAug")
        self._validated_shapes: set[tuple[int, ...]] = set()

    @classmethod
    def from_config(cls, config: Config, tta: bool = False) -> InferencePipeline:
        """Use the pipeline of the config's test set, or its `tta_pipeline`."""
        return cls(get_tta_pipeline(config) if tta else get_test_pipeline(config))

    def get_settings(self) -> list[dict[str, Any]]:
        """Return the transform configs that determine the tensor, for a digest."""
        if self.loader.is_default:
            return self._transform_configs
        return [self._loader_config, *self._transform_configs]

    def has_transform(self, name: str) -> bool:
        """Return whether a transform after the loader has the class `name` or derives from it."""
        return any(name in get_type_names(transform) for transform in self._transforms)

    def validate_file(self, path: Path) -> None:
        """Run `validate_geometry` on `path`. An unreadable file is reported later, by inference."""
        if not self._has_custom_transforms:
            return
        try:
            results = self.loader.load(path)
        except UserError:
            return
        validate_geometry(self._transforms, results)

    def pack_file(self, path: Path) -> dict[str, Any]:
        """Decode `path`, and `pack` it."""
        return self.pack(self.loader.load(path))

    def pack(self, results: dict[str, Any]) -> dict[str, Any]:
        """Apply the transforms after the loader, and return `inputs` and `data_samples`.

        It is thread-safe.

        Args:
            results: from `ImageLoader.load` or `build_results`. It is not modified.
        """
        shape = results["img"].shape
        # A transform may write into the image, which the caller still uses.
        results = copy.deepcopy(
            results, {id(results.get(key)): results.get(key) for key in _SHARED_KEYS}
        )
        if self._has_custom_transforms:
            results = add_placeholder_labels(results)
        try:
            with _TRANSFORM_LOCK if self._needs_lock else nullcontext():
                if shape not in self._validated_shapes:
                    validate_geometry(self._transforms, results)
                    self._validated_shapes.add(shape)
                for transform in self._transforms:
                    results = transform(results)
        except KeyError as error:
            raise UserError(
                f"A transform of the test pipeline needs results[{error}], which is not set for "
                "this input. Pass an image file, or remove that transform."
            ) from error
        return results


def _remove_label_loaders(pipeline: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return a copy of `pipeline` without label loaders, also inside `TestTimeAug`."""
    remaining = [copy.deepcopy(config) for config in pipeline if not is_label_loader(config)]
    for config in remaining:
        if get_type_names(config)[0] == "TestTimeAug":
            alternatives = map(_remove_label_loaders, config["transforms"])
            config["transforms"] = list(filter(None, alternatives))
    return remaining
