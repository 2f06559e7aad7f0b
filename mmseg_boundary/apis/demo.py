"""The `demo` command: the whole workflow on generated scenes, on a CPU and with no download."""

from __future__ import annotations

import json
import warnings
from collections.abc import Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
from mmengine import Config

from ..analysis.compare import REPORT_FILES, compare
from ..analysis.record import RunRecord
from ..engine.config import load_config
from ..fileio.images import write_image
from ..fileio.output_guard import guard_directory
from ..fileio.synthetic import write_scenes
from ..visualization import draw_class_overlay, draw_error_overlay, label_pages
from .audit import audit_checkpoint
from .ood.main import OODSettings, evaluate_benchmark
from .train import train_model

_ARMS = {"control": "demo_control", "boundary": "demo"}
_AUDITED_IMAGE_COUNT = 8
_DIRECTORIES = (*_ARMS, "scenes", "targets", "unknown", "audit")
_FILE_NAMES = (*REPORT_FILES, "summary.json", "predictions.png")


@label_pages("generated scenes")
def run_demo(output_directory: Path, max_iters: int) -> None:
    """Train two models for `max_iters` iterations, evaluate them and write the reports."""
    warnings.filterwarnings("ignore", module="mmseg|mmengine|mmcv|torch")

    def list_outputs() -> list[Path]:
        paths = (path for name in _DIRECTORIES for path in (output_directory / name).rglob("*"))
        return [path for path in paths if not path.is_dir()]

    with (
        guard_directory(output_directory, "demo", _FILE_NAMES) as guard,
        guard.track_library_outputs(list_outputs),
    ):
        _run_stages(output_directory, max_iters)


def _run_stages(output_directory: Path, max_iters: int) -> None:
    data_root = output_directory / "scenes"

    def load_arm_config(arm: str) -> Config:
        options = {"train_cfg.max_iters": max_iters, "train_cfg.val_interval": max_iters}
        config = load_config(_ARMS[arm], data_root, options | {"log_level": "ERROR"})
        for transform in config.train_dataloader.dataset.pipeline:
            if transform["type"] == "LoadEdges":
                transform["cache_dir"] = str(output_directory / "targets")
        return config

    _print_stage("Generating street scenes")
    write_scenes(data_root)
    for arm in _ARMS:
        _print_stage(f"Training the {arm} model for {max_iters} iterations")
        train_model(load_arm_config(arm), output_directory / arm)
        print(f"   {_format_metrics(output_directory / arm / 'val' / f'iter_{max_iters}')}")
    record = RunRecord.load(output_directory / "boundary/val" / f"iter_{max_iters}")
    _draw_predictions(record, output_directory)

    checkpoint = str(output_directory / "boundary" / f"iter_{max_iters}.pth")
    _print_stage("Detecting an out-of-distribution (OOD) object")
    settings = OODSettings(load_arm_config("boundary"), checkpoint)
    with redirect_stdout(None):  # MMEngine prints each checkpoint that it loads
        metrics = evaluate_benchmark(
            settings, "RoadAnomaly21", data_root, output_directory / "unknown"
        )
    print(
        f"   AuPRC {metrics['AuPRC']:.1f}; maximum softmax has {metrics['AuPRC/max_softmax']:.1f}"
    )
    _print_stage("Auditing the model under adverse conditions")
    with redirect_stdout(None):
        audit = audit_checkpoint(
            load_arm_config("boundary"),
            checkpoint,
            output_directory / "audit",
            _AUDITED_IMAGE_COUNT,
        )

    _print_stage("Comparing the two models")
    comparison = compare([f"{arm}={output_directory / arm}" for arm in _ARMS], output_directory)
    print(f"{comparison.page.text()}\n\nAll metrics are from generated scenes.")
    print(f"Predictions:     {output_directory / 'predictions.png'}")
    print(f"OOD detection:   {output_directory / 'unknown/report.html'}")
    print(f"Robustness:      {audit.report}")
    print(f"Report:          {comparison.report}")


def _print_stage(text: str) -> None:
    print(f"== {text}", flush=True)


def _format_metrics(directory: Path) -> str:
    summary: Mapping[str, Any] = json.loads(
        (directory / "summary.json").read_text(encoding="utf-8")
    )
    return ", ".join(f"{key} {summary[key]:.1f}" for key in ("mIoU", "thin_mIoU", "BIoU@3"))


def _draw_predictions(record: RunRecord, output_directory: Path) -> None:
    """Write the four worst images, each with its label, prediction and error overlay."""
    table = record.table
    rows = []
    for image, label, prediction in list(record.thumbnails.values())[:4]:
        overlays = [draw_class_overlay(None, classes, table) for classes in (label, prediction)]
        panels = [image, *overlays, draw_error_overlay(image, label, prediction, table)]
        rows.append(np.hstack([np.pad(panel, [(2, 2), (2, 2), (0, 0)]) for panel in panels]))
    write_image(output_directory / "predictions.png", np.vstack(rows).repeat(2, 0).repeat(2, 1))
