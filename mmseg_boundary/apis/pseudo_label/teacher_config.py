"""Deriving the teacher's config from the config of the user's own model."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from mmcv.transforms import Compose
from mmengine import Config

from ...datasets.context import get_context, iterate_subdatasets
from ...datasets.image_loader import ImageLoader, is_label_loader
from ...engine.config import (
    DATALOADER_KEYS,
    ConfigNode,
    build_dataset,
    enumerate_nodes,
    find_dataset_configs,
    get_test_dataset_config,
    iterate_nodes,
)
from ...engine.data_validation import find_mask_loader
from ...engine.schedule import get_value
from ...functional.labels import VOID
from ...utils.errors import UserError

ENCODERS = ("facebook/dinov2-small", "facebook/sam2.1-hiera-tiny")

_WRAPPER_TYPE = "PseudoLabeledDataset"
_RESIZE_TYPES = ("Resize", "ResizeShortestEdge")
_META_KEYS = (
    *("frame_id", "img_path", "seg_map_path", "ori_shape", "img_shape"),
    *("scale_factor", "flip", "flip_direction"),
)
_INHERITED_KEYS = ("custom_imports", "default_scope", "env_cfg", "log_level")
_MIN_LARGE_IMAGE_SIZE = 640  # of the shorter side; smaller images are enlarged for the encoders
_MIN_ITERATIONS = 1000
_ITERATIONS_PER_IMAGE = 2
_MAX_IMAGES_FOR_FLIPS = 150
_MAX_IMAGES_FOR_SCALES = 50
_SCALE_FACTORS = 0.833, 1.0, 1.25
_TILE_CELLS = 34
_TILE_STRIDE_CELLS = 30


def find_wrappers(config: Mapping[str, Any]) -> list[ConfigNode]:
    """Return the `PseudoLabeledDataset` nodes of the training loader."""
    nodes = iterate_nodes(config.get("train_dataloader"))
    return [node for node in nodes if node.get("type") == _WRAPPER_TYPE]


def remove_pseudo_labels(config: Config) -> Config:
    """Return a copy of `config` that trains on its manual labels alone."""
    config = copy.deepcopy(config)
    for wrapper in find_wrappers(config):
        labeled_dataset = wrapper["dataset"]
        wrapper.clear()
        wrapper.update(labeled_dataset)
    return config


def build_teacher_config(config: Config) -> Config:
    """Return the config of a teacher for the labeled data of `config`.

    A config of a `FoundationSegmentor` is used as it is. Any other contributes its datasets, its
    image and label loaders and its test-time resizing. Its `pseudo_label_teacher` key, if any,
    overrides the result.
    """
    config = remove_pseudo_labels(config)
    dataset = build_dataset(config, "train")
    if not all(map(find_mask_loader, iterate_subdatasets(dataset))):
        raise UserError(
            f"The training pipeline of {config.filename} loads or remaps its labels with a custom "
            "transform, so the ids of its masks are unknown. Use LoadAnnotations or LoadLabel."
        )
    if config.model.get("type") == "FoundationSegmentor":
        return config
    values = config.to_dict()
    overrides = values.get("pseudo_label_teacher") or {}
    context = get_context(next(iterate_subdatasets(dataset)))
    test_pipeline = get_test_dataset_config(config).get("pipeline", [])
    resizes = [transform for transform in test_pipeline if transform["type"] in _RESIZE_TYPES]
    example = Compose(copy.deepcopy(resizes))(context.loader.load(context.samples[0].image))
    is_large = min(example["img"].shape[:2]) >= _MIN_LARGE_IMAGE_SIZE
    cell_size = get_value(overrides, ("model", "backbone", "cell_size")) or (32 if is_large else 20)
    pack_crop = {
        "type": "PackTileCrop",
        "crop_size": cell_size * (14 if is_large else 7),
        "cell_size": cell_size,
        "tile_size": cell_size * _TILE_CELLS,
        "tile_stride": cell_size * _TILE_STRIDE_CELLS,
    }
    ignore_index = _find_ignore_index(values["model"].get("decode_head"))
    teacher = {key: values[key] for key in _INHERITED_KEYS if key in values}
    teacher["model"] = _build_model(len(context.table), ignore_index, pack_crop)
    image_count = sum(map(len, iterate_subdatasets(dataset)))
    teacher |= _build_schedule(image_count)
    training_transforms = [*_select_augmentations(image_count), pack_crop]
    teacher |= _build_loaders(values, resizes, training_transforms, ignore_index)
    if context.table.thin:
        teacher["train_dataloader"]["sampler"] = {"type": "ThinClassSampler"}
        teacher["model"]["decode_head"]["loss_decode"][1]["thin_weight"] = 3.0
    teacher_config = Config(teacher, filename=config.filename)
    teacher_config.merge_from_dict(overrides)
    return teacher_config


def _find_ignore_index(section: Any, default: int = VOID) -> int:
    nodes = [node for _, node in enumerate_nodes(section)]
    return next((node["ignore_index"] for node in nodes if "ignore_index" in node), default)


def _build_model(num_classes: int, ignore_index: int, pack_crop: ConfigNode) -> ConfigNode:
    return {
        "type": "FoundationSegmentor",
        "data_preprocessor": {
            "type": "SegDataPreProcessor",
            "bgr_to_rgb": True,
            "size": (pack_crop["crop_size"],) * 2,
            "seg_pad_val": ignore_index,
        },
        "backbone": {
            "type": "FrozenEncoders",
            "encoders": list(ENCODERS),
            "cell_size": pack_crop["cell_size"],
        },
        "decode_head": {
            "type": "FeatureFusionHead",
            "num_classes": num_classes,
            "ignore_index": ignore_index,
            "loss_decode": [
                {"type": "BoundaryWeightedLoss", "by_class": 0.5},
                {"type": "SoftDiceLoss", "loss_weight": 2.0},
            ],
        },
        "test_cfg": {
            "mode": "slide",
            "crop_size": (pack_crop["tile_size"],) * 2,
            "stride": (pack_crop["tile_stride"],) * 2,
        },
    }


def _build_schedule(image_count: int) -> ConfigNode:
    max_iters = max(_MIN_ITERATIONS, _ITERATIONS_PER_IMAGE * image_count)
    return {
        "optim_wrapper": {
            "type": "OptimWrapper",
            "optimizer": {"type": "AdamW", "lr": 6e-3, "weight_decay": 0.05},
        },
        "param_scheduler": [
            {"type": "LinearLR", "start_factor": 0.1, "end": 30, "by_epoch": False},
            {"type": "PolyLR", "power": 1.0, "by_epoch": False},
        ],
        "train_cfg": {"type": "IterBasedTrainLoop", "max_iters": max_iters},
        "randomness": {"seed": 0},
        "log_processor": {"by_epoch": False},
        "default_hooks": {
            "logger": {"type": "LoggerHook", "interval": 50, "log_metric_by_epoch": False},
            "checkpoint": {
                "type": "CheckpointHook",
                "by_epoch": False,
                "interval": 200,
                "max_keep_ckpts": 1,
            },
        },
    }


def _select_augmentations(image_count: int) -> list[ConfigNode]:
    """Each variant of an image must be encoded, which pays only if the image is drawn often."""
    transforms: list[ConfigNode] = []
    if image_count <= _MAX_IMAGES_FOR_SCALES:
        resizes = [[{"type": "Resize", "scale_factor": factor}] for factor in _SCALE_FACTORS]
        transforms.append({"type": "RandomChoice", "transforms": resizes})
    if image_count <= _MAX_IMAGES_FOR_FLIPS:
        transforms.append({"type": "RandomFlip", "prob": 0.5})
    return transforms


def _build_loaders(
    values: ConfigNode,
    resizes: list[ConfigNode],
    training_transforms: list[ConfigNode],
    ignore_index: int,
) -> ConfigNode:
    """Return the teacher's data loaders, with the loops and evaluators of those that exist."""
    workers = values["train_dataloader"].get("num_workers", 0)
    train_sets = []
    for dataset, image_loader, label_loader in _iterate_datasets(values["train_dataloader"]):
        pipeline = [image_loader, label_loader, *resizes, *training_transforms]
        train_sets.append(dataset | {"pipeline": pipeline})
    loaders: ConfigNode = {
        "train_dataloader": {
            "batch_size": 8,
            "num_workers": workers,
            "sampler": {"type": "ResumableSampler"},
            "dataset": _concatenate(train_sets),
        }
    }
    pack = {"type": "PackSegInputs", "meta_keys": list(_META_KEYS)}
    loaders["test_pipeline"] = [train_sets[0]["pipeline"][0], *resizes, pack]
    for key in DATALOADER_KEYS[1:]:
        split = key.removesuffix("_dataloader")
        datasets = [
            dataset | {"pipeline": [image_loader, *resizes, *filter(None, [label_loader]), pack]}
            for dataset, image_loader, label_loader in _iterate_datasets(values.get(key))
        ]
        if datasets:
            metric_index = _find_ignore_index(values.get(f"{split}_evaluator"), ignore_index)
            loaders[f"{split}_cfg"] = {"type": f"{split.title()}Loop"}
            loaders[f"{split}_evaluator"] = {"type": "BoundaryMetric", "ignore_index": metric_index}
            loaders[key] = {
                "batch_size": 1,
                "num_workers": workers,
                "sampler": {"type": "DefaultSampler", "shuffle": False},
                "dataset": _concatenate(datasets),
            }
    return copy.deepcopy(loaders)


def _iterate_datasets(
    loader: ConfigNode | None,
) -> Iterator[tuple[ConfigNode, ConfigNode, ConfigNode | None]]:
    """Yield each dataset of a loader, with transforms that load its BGR images and its labels."""
    for _, dataset in find_dataset_configs(loader):
        transforms = dataset.get("pipeline", [])
        image_loader = next(
            (transform for transform in transforms if not is_label_loader(transform)),
            {"type": "LoadImageFromFile"},
        )
        if not ImageLoader.from_pipeline([image_loader]).is_default:
            image_loader = {"type": "LoadImageAsBGR", "loader": image_loader}
        yield dataset, image_loader, next(filter(is_label_loader, transforms), None)


def _concatenate(datasets: list[ConfigNode]) -> ConfigNode:
    return datasets[0] if len(datasets) == 1 else {"type": "ConcatDataset", "datasets": datasets}
