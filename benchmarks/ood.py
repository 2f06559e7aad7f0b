"""Measure CamVid accuracy and OOD detection.

    python -m benchmarks.ood WORK_DIR [ARM...]

The arm `left_out` is for tuning: it trains without cars and bicyclists, and then detects them. The
other arms are evaluated on SegmentMeIfYouCan's labeled images. Existing checkpoints are reused.
"""

from __future__ import annotations

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmseg_boundary.apis.ood import main as ood
from mmseg_boundary.apis.train import evaluate_checkpoint, train_model
from mmseg_boundary.engine.config import load_config
from mmseg_boundary.fileio.builtin_classes import CAMVID
from mmseg_boundary.models.uncertainty import SCORES
from mmseg_boundary.utils.allocator import configure_allocator

from .left_out import OOD_CLASSES, TASKS, write_tasks
from .timing import SHARED_DIRECTORY, save_results

DATA_ROOT = SHARED_DIRECTORY / "data"
CONTROL = "resnet18_camvid_control"
EVIDENTIAL = "resnet18_camvid_evidential"
FINE_TUNE = {"train_cfg.max_iters": 150, "optim_wrapper.optimizer.lr": 3e-4, "randomness.seed": 1}
KNOWN_METAINFO = {"classes": [name for name in CAMVID.names if name not in OOD_CLASSES]}
ARMS: dict[str, tuple[str, dict[str, Any]]] = {
    "left_out": (
        EVIDENTIAL,
        {
            "train_cfg.max_iters": 300,
            "model.decode_head.num_classes": len(KNOWN_METAINFO["classes"]),
        }
        | {f"{split}_dataloader.dataset.metainfo": KNOWN_METAINFO for split in ("train", "val")},
    ),
    "control": (CONTROL, {}),
    "evidential": (EVIDENTIAL, {}),
    **{
        f"w{order}": (EVIDENTIAL, FINE_TUNE | {"model.decode_head.loss_decode.order": order})
        for order in (3, 2, 1)
    },
    "cross_entropy": (CONTROL, FINE_TUNE),
}
SCORES_BY_ARM = {"control": [name for name in SCORES if name != "vacuity"]}
SCORES_BY_ARM |= {"evidential": ["novelty", "vacuity"]} | {f"w{n}": ["vacuity"] for n in (1, 2, 3)}


def train_arm(work_directory: Path, arm: str) -> ood.OODSettings:
    """Train `arm` unless its checkpoint exists. Fine-tunes start from the control."""
    name, options = ARMS[arm]
    config = load_config(name, DATA_ROOT / "CamVid", options)
    checkpoint = work_directory / arm / f"iter_{config.train_cfg.max_iters}.pth"
    if not checkpoint.exists():
        train_config = load_config(name, DATA_ROOT / "CamVid", options)
        train_config.val_cfg = train_config.val_dataloader = train_config.val_evaluator = None
        if FINE_TUNE.items() <= options.items():
            train_config.load_from = train_arm(work_directory, "control").checkpoint
        train_model(train_config, work_directory / arm)
    config.val_dataloader.dataset.indices = list(range(0, 101, 4))  # val is one 15 Hz clip
    if arm == "control":  # it trains without dropout, which `mc_dropout` needs
        config.model.decode_head.dropout_ratio = 0.1
    return ood.OODSettings(config, str(checkpoint))


def measure_arm(work_directory: Path, arm: str) -> dict[str, Any]:
    settings = train_arm(work_directory, arm)
    output_directory = work_directory / arm / "ood"
    results = {}
    if arm == "left_out":
        write_tasks(DATA_ROOT / "CamVid", output_directory / "data")
        benchmarks = {
            name: (layout, output_directory / "data" / name) for name, layout in TASKS.items()
        }
    else:
        benchmarks = {name: (name, DATA_ROOT) for name in ("RoadAnomaly21", "RoadObstacle21")}
        config = load_config(
            ARMS[arm][0], DATA_ROOT / "CamVid", {"test_evaluator.families": ["IoU"]}
        )
        scores = evaluate_checkpoint(config, settings.checkpoint, output_directory / "camvid")
        results["CamVid"] = {key: scores[key] for key in ("mIoU", "thin_mIoU")}
    if arm == "cross_entropy":  # the fine-tunes' control, only for accuracy
        return results
    calibration = None
    if SCORES_BY_ARM.get(arm) != ["vacuity"]:
        calibration = output_directory / "calibration"
        results["calibration"] = ood.calibrate_model(settings, calibration)
    settings = replace(settings, scores=SCORES_BY_ARM.get(arm, ()))
    options = {"short_side": 360, "all_components": arm != "left_out"}
    for name, (benchmark, root) in benchmarks.items():
        results[name] = ood.evaluate_benchmark(
            settings, benchmark, root, output_directory / name, calibration, **options
        )
    return results


if __name__ == "__main__":
    configure_allocator()
    for arm_name in sys.argv[2:] or ARMS:
        save_results("ood", {arm_name: measure_arm(Path(sys.argv[1]), arm_name)})
