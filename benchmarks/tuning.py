"""Screen training settings on a held-out CamVid sequence.

    python -m benchmarks.tuning WORK_DIR [ARM...] [--seed N]

Each arm trains without the sequence 0006R0, and is evaluated on every second image of it and every
sixth validation image. Runs resume, and existing checkpoints are reused.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from mmengine import Config

from mmseg_boundary.apis.inference.predictor import Predictor
from mmseg_boundary.apis.train import evaluate_checkpoint, train_model
from mmseg_boundary.engine.config import build_dataset, load_config
from mmseg_boundary.fileio.atomic import write_atomically
from mmseg_boundary.utils.allocator import configure_allocator

from . import soft_labels  # noqa: F401  (registers its components)
from .headline import NO_VALIDATION
from .timing import SHARED_DIRECTORY, save_results

DATA_ROOT = SHARED_DIRECTORY / "data" / "CamVid"
HELD_OUT_INDICES = range(62, 163)
TRAINING_INDICES = [index for index in range(367) if index not in HELD_OUT_INDICES]
METRICS = ("mIoU", "thin_mIoU", "BIoU@3")

_STUDY_DIRECTORY = Path(__file__).parent / "camvid_study"
_SCREENING = {"train_cfg.max_iters": 400}
_PIPELINE = "train_dataloader.dataset.pipeline"


class Arm(NamedTuple):
    """A config, its overrides, and a function that edits it further, given the work directory."""

    config: str | Path
    options: Mapping[str, Any] = {}
    edit: Callable[[Config, Path], Any] = lambda config, work_directory: None


def add_dino_features(config: Config, _: Path, loss_weight: float = 2.0) -> None:
    head = {"in_channels": [256, 512], "in_index": [2, 3], "decoder_channels": 128}
    config.model.auxiliary_head.append({"type": "FeatureHead", "loss_weight": loss_weight, **head})
    pipeline = config.train_dataloader.dataset.pipeline
    pipeline.insert(3, {"type": "LoadFeatures", "model": "facebook/dinov2-small"})


def add_soft_labels(config: Config, work_directory: Path) -> None:
    directory = work_directory / "soft_labels"
    write_soft_labels(work_directory / "teacher", directory)
    config.model.auxiliary_head.append({"type": "SoftLabelHead"})
    pipeline = config.train_dataloader.dataset.pipeline
    pipeline.insert(3, {"type": "LoadSoftLabels", "directory": str(directory)})
    pipeline[-1].type = "PackWithSoftLabels"


def build_student_arm(edit: Any = Arm._field_defaults["edit"], **options: Any) -> Arm:
    return Arm(_STUDY_DIRECTORY / "full_no_teacher.py", _SCREENING | options, edit)


ARMS = {
    "recipe": build_student_arm(),
    "dino_features": build_student_arm(add_dino_features),
    "dino_features_x4": build_student_arm(lambda *arguments: add_dino_features(*arguments, 8.0)),
    "soft_labels": build_student_arm(add_soft_labels),
    "soft_labels_mixed": build_student_arm(
        add_soft_labels, **{"model.data_preprocessor.type": "CutMixPreprocessor"}
    ),
    "padded_test": build_student_arm(**{"model.data_preprocessor.test_cfg.size_divisor": 32}),
    "large_crops": build_student_arm(
        **{
            "model.data_preprocessor.size": (288, 288),
            f"{_PIPELINE}.3.crop_size": (288, 288),
            "train_dataloader.batch_size": 3,
        }
    ),
}


def write_soft_labels(teacher_directory: Path, directory: Path) -> None:
    """Save the missing class probabilities of the training images, from `teacher_camvid`.

    That teacher is fitted on the held-out sequence too, which can only favor its students.
    """
    config = load_config("teacher_camvid", DATA_ROOT, NO_VALIDATION)
    predictor = Predictor(config, train_once(config, teacher_directory))
    dataset = build_dataset(config, "train")
    for index in TRAINING_INDICES:
        image_path = Path(dataset.get_data_info(index)["img_path"])
        path = directory / f"{image_path.stem}.npy"
        if not path.exists():
            with write_atomically(path) as temporary_path:
                np.save(temporary_path, predictor(image_path).probabilities.astype(np.float16))


def load_arm(work_directory: Path, name: str, seed: int) -> Config:
    """Return the config of an arm, with the tuning set as its test set."""
    arm = ARMS[name]
    options = {"train_dataloader.dataset.indices": TRAINING_INDICES, "randomness.seed": seed}
    options |= {"default_hooks.checkpoint.max_keep_ckpts": 1, **arm.options}
    config = load_config(arm.config, DATA_ROOT, options)
    dataset = config.val_dataloader.dataset
    held_out = {**dataset, "split": "train", "indices": list(HELD_OUT_INDICES[::2])}
    datasets = [held_out, {**dataset, "indices": list(range(0, 101, 6))}]
    config.test_dataloader.dataset = {"type": "ConcatDataset", "datasets": datasets}
    config.val_cfg = config.val_dataloader = config.val_evaluator = None
    arm.edit(config, work_directory)
    return config


def train_once(config: Config, directory: Path) -> str:
    """Train `config` unless its last checkpoint exists, and return that checkpoint."""
    checkpoint = directory / f"iter_{config.train_cfg.max_iters}.pth"
    if not checkpoint.exists():
        train_model(
            Config({**config.to_dict(), "resume": True}, filename=config.filename), directory
        )
    return str(checkpoint)


def measure_arm(work_directory: Path, name: str, seed: int) -> dict[str, float]:
    config = load_arm(work_directory, name, seed)
    checkpoint = train_once(config, work_directory / f"{name}_seed_{seed}")
    metrics = evaluate_checkpoint(config, checkpoint, Path(checkpoint).parent / "tuning")
    return {key: metrics[key] for key in METRICS}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("arms", nargs="*")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    configure_allocator()
    for arm_name in args.arms or ARMS:
        result = measure_arm(args.work_directory, arm_name, args.seed)
        save_results("tuning", {f"{arm_name}, seed {args.seed}": result})
