"""Validation of a dataset's files, shared by `check` and every job that runs a model on them.

Each image and mask is decoded once. A dataset that passes leaves a marker in the user's cache,
named by its files' signatures, so that later jobs only call `stat`.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from mmcv.transforms import LoadImageFromFile, TestTimeAug
from mmengine import Config
from mmengine.dataset import BaseDataset
from mmengine.dist import all_gather_object, get_dist_info
from mmseg.datasets import LoadAnnotations

from ..datasets.context import Results, get_context, iterate_subdatasets
from ..datasets.ignore_index import apply_ignore_index
from ..datasets.image_loader import ImageLoader
from ..datasets.transforms.geometry import validate_dataset_geometry
from ..datasets.transforms.loading import LoadFrame, LoadLabel
from ..fileio.bit_depth import validate_bit_depth
from ..fileio.class_table import ClassTable
from ..fileio.images import estimate_max_workers, open_image
from ..fileio.masks import read_mask
from ..fileio.result_cache import get_cache_root, get_file_signature
from ..fileio.validation import (
    SampleValidation,
    raise_validation_errors,
    validate_class_counts,
    validate_same_size,
)
from ..functional.labels import VOID, compute_histogram
from ..utils.errors import UserError
from ..utils.progress import map_in_threads
from ..utils.sampling import select_evenly_spaced
from ..version import __version__
from .config import PACKAGE, build_dataset, iterate_nodes
from .unpaired_files import report_unpaired_files

_KNOWN_PACKAGES = ("mmseg.", "mmcv.", f"{PACKAGE}.")
_SAMPLE_KEYS = {"img_path", "seg_map_path", "label_map", "reduce_zero_label", "seg_fields"}
_SAMPLE_KEYS |= {"sample_idx", "frame_id"}


def validate_splits(config: Config, splits: Sequence[str]) -> None:
    """Build and validate the datasets of `splits`, and report their unpaired files.

    Every rank must call it. The errors of all splits are raised together.
    """
    datasets = [build_dataset(config, split) for split in splits]
    errors = []
    for split, dataset in zip(splits, datasets, strict=True):
        try:
            validate_split(config, split, dataset)
        except UserError as error:
            errors.append(str(error))
    report_unpaired_files(datasets)
    if errors:
        raise UserError("\n".join(dict.fromkeys(errors)))


def validate_split(config: Config, split: str, dataset: Any, use_cache: bool = True) -> None:
    """Validate `dataset`, built from `split`, under the config's `ignore_index` and evaluator."""
    if all(find_mask_loader(subdataset) for subdataset in iterate_subdatasets(dataset)):
        apply_ignore_index(dataset, config, split)
    validate_dataset(dataset, allow_void=is_format_only(config, split), use_cache=use_cache)
    if split != "train":
        for subdataset in iterate_subdatasets(dataset):
            if isinstance(subdataset, BaseDataset):
                validate_dataset_geometry(subdataset)


def is_format_only(config: Config, split: str) -> bool:
    """Return whether the evaluator of `split` only writes predictions, and needs no labels."""
    return any(node.get("format_only") for node in iterate_nodes(config.get(f"{split}_evaluator")))


def validate_dataset(
    dataset: Any, max_samples: int | None = None, allow_void: bool = False, use_cache: bool = True
) -> None:
    """Raise a `UserError` that lists the files which the pipeline cannot load, or would misread.

    Every rank must call it; the ranks share the decoding.

    Args:
        dataset: an MMSeg dataset, which may be wrapped.
        max_samples: validate at most this many evenly spaced samples of each subdataset.
        allow_void: accept masks that are all void, as those of a benchmark's test split are.
        use_cache: skip a dataset that has passed before and is unchanged.
    """
    for subdataset in iterate_subdatasets(dataset):
        if isinstance(subdataset, BaseDataset) and len(subdataset):
            indices = select_evenly_spaced(range(len(subdataset)), max_samples or len(subdataset))
            samples = [subdataset.get_data_info(index) for index in indices]
            is_subset = len(samples) < len(subdataset)
            _Validator(subdataset).validate(samples, allow_void or is_subset, use_cache)


def find_mask_loader(dataset: BaseDataset) -> LoadLabel | LoadAnnotations | None:
    """Return the transform that loads the masks, if the dataset's class table describes its result.

    That is not so for an anomaly track, for a custom loader, or for `LoadAnnotations` followed
    directly by a custom transform, which may remap the labels.
    """
    if not isinstance(dataset, BaseDataset):
        return None
    if "track" in dataset.metainfo or "classes" not in dataset.metainfo:
        return None
    transforms = list(flatten_transforms(dataset.pipeline.transforms))
    for transform, successor in zip(transforms, transforms[1:] + transforms[-1:], strict=True):
        if isinstance(transform, LoadLabel):
            return transform
        if type(transform) is LoadAnnotations and not transform.backend_args:
            is_known = type(successor).__module__.startswith(_KNOWN_PACKAGES)
            return transform if is_known else None
    return None


def flatten_transforms(transforms: Sequence[Any]) -> Iterator[Any]:
    """Yield `transforms`, with those of its first view in place of a `TestTimeAug`."""
    for transform in transforms:
        if isinstance(transform, TestTimeAug):
            yield from flatten_transforms(transform.subroutines[0].transforms)
        else:
            yield transform


class _Validator:
    """Decodes the samples of one dataset with the loaders of its own pipeline."""

    def __init__(self, dataset: BaseDataset) -> None:
        self.image_loader = ImageLoader.from_dataset(dataset)
        self.mask_loader = find_mask_loader(dataset)
        self.table = get_context(dataset).table if self.mask_loader else None
        self.ignore_index = get_context(dataset).ignore_index if self.mask_loader else VOID

    def validate(self, samples: list[Results], allow_void: bool, use_cache: bool) -> None:
        if not _can_load_by_path(self.image_loader, samples[0]):
            return
        marker_path = self._get_marker_path(samples, allow_void)
        if use_cache and all(all_gather_object(os.path.exists(marker_path))):  # noqa: PTH110
            return
        inspections = self._inspect_samples(samples)
        raise_validation_errors(inspections)
        image_paths = [Path(sample["img_path"]) for sample in samples]
        validate_bit_depth(image_paths, self.image_loader.read)
        if self.table and "seg_map_path" in samples[0] and not allow_void:
            pixel_counts = sum(inspection.pixel_counts for inspection in inspections)
            validate_class_counts(
                np.asarray(pixel_counts), self.table, Path(samples[0]["seg_map_path"])
            )
        with suppress(OSError):  # with a read-only cache, each job validates again
            marker_path.parent.mkdir(parents=True, exist_ok=True)
            marker_path.touch()

    def _get_marker_path(self, samples: list[Results], allow_void: bool) -> Path:
        mask_settings = getattr(self.mask_loader, "imdecode_backend", None)
        image_settings = (
            self.image_loader.name,
            getattr(self.image_loader.transform, "__dict__", None),
        )
        settings = __version__, image_settings, mask_settings, self.table, allow_void
        digest = hashlib.sha256(repr(settings).encode())
        for sample in samples:
            for key in ("img_path", "seg_map_path"):
                digest.update(repr(_get_file_signature(sample.get(key))).encode())
        return get_cache_root() / "validated" / digest.hexdigest()

    def _inspect_samples(self, samples: list[Results]) -> list[SampleValidation]:
        rank, world_size = get_dist_info()
        max_threads = estimate_max_workers(Path(samples[0]["img_path"]))
        shard = samples[rank::world_size]
        inspections = map_in_threads(
            self._inspect_sample, shard, "Validating data", max_threads=max_threads
        )
        shards = all_gather_object(inspections)
        return [shards[index % world_size][index // world_size] for index in range(len(samples))]

    def _inspect_sample(self, sample: Results) -> SampleValidation:
        image_path = Path(sample["img_path"])
        try:
            image_shape = self.image_loader.load(image_path)["ori_shape"]
            if self.table is None or "seg_map_path" not in sample:
                return SampleValidation(np.zeros(256, np.int64))
            labels = self._load_labels(sample, self.table)
            validate_same_size(Path(sample["seg_map_path"]), labels.shape, image_path, image_shape)
        except UserError as error:
            return SampleValidation.from_error(error)
        return SampleValidation(compute_histogram(labels))

    def _load_labels(self, sample: Results, table: ClassTable) -> np.ndarray:
        """Read a mask through `table`, and verify that `LoadAnnotations`, if used, agrees."""
        path = Path(sample["seg_map_path"])
        if not isinstance(self.mask_loader, LoadAnnotations):
            return read_mask(path, table)
        with open_image(path) as mask:
            mode = mask.mode
            is_multichannel = len(mask.getbands()) > 1
        if is_multichannel:
            raise _build_misread_error(path, f"it is a color mask (mode {mode})")
        labels = read_mask(path, table)
        if mode == "L":
            return labels
        loaded = self.mask_loader({**sample, "seg_fields": []})["gt_seg_map"]
        if loaded.shape != labels.squeeze().shape:
            raise _build_misread_error(path, "its imdecode_backend expands the palette to colors")
        loaded = loaded.reshape(labels.shape)
        is_ignored = (loaded >= len(table)) | (loaded == self.ignore_index)
        if not np.where(labels == VOID, is_ignored, loaded == labels).all():
            cause = "it reads palette indices, not colors" if mode == "P" else "ids exceed 255"
            raise _build_misread_error(path, cause)
        return labels


def _can_load_by_path(loader: ImageLoader, sample: Results) -> bool:
    """Return whether `loader` needs only a local `img_path`. A custom one may need other keys."""
    if getattr(loader.transform, "backend_args", None) or "img_path" not in sample:
        return False
    return type(loader.transform) in (LoadImageFromFile, LoadFrame) or sample.keys() <= _SAMPLE_KEYS


def _get_file_signature(path: str | None) -> tuple[Any, ...] | None:
    try:
        return None if path is None else get_file_signature(Path(path))
    except OSError:
        return None


def _build_misread_error(path: Path, cause: str) -> UserError:
    return UserError(
        f"LoadAnnotations misreads {path}: {cause}. Save the masks as 8-bit class ids, or use a "
        "SegFolderDataset, whose class table maps ids and colors, with dict(type='LoadLabel') "
        "instead of LoadAnnotations in each pipeline."
    )
