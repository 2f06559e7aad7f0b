"""Training and testing with the upstream runner, on GPUs or a CPU, on one or several ranks."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from mmengine import Config
from mmengine.device import get_device
from mmengine.dist import is_distributed
from mmengine.logging import MessageHub, print_log
from mmengine.optim import AmpOptimWrapper
from mmengine.runner import Runner

from ..engine.acceleration import compile_model, enable_inference_autocast, select_amp_dtype
from ..engine.config import disable_pretrained_weights, get_tta_pipeline, iterate_nodes
from ..engine.data_validation import validate_splits
from ..engine.optimizers.frozen_weights import FrozenWeightsHook
from ..engine.optimizers.merged_groups import MergedGroupsHook
from ..engine.preparation import requires_preparation
from ..engine.runner_outputs import GuardedRunner, guard_runner_outputs
from ..utils.errors import UserError

_DEFAULT_HOOKS = {
    "checkpoint_guard": "CheckpointGuardHook",
    "condition_record": "ConditionRecordHook",
    "loss_log": "LossLogHook",
    "schedule": "ScheduleHook",
    "tracker": "TrackerHook",
}
_AMP_ARGUMENTS = ("loss_scale", "dtype", "use_fsdp")


def build_runner(config: Config, work_dir: str | Path | None = None) -> Runner:
    """Adapt `config` in place to this machine, add the hooks it needs, and build its runner."""
    default_work_dir = Path("work_dirs", Path(config.filename or "run").stem)
    config.work_dir = str(work_dir or config.get("work_dir") or default_work_dir)
    _add_hooks(config)
    if not torch.cuda.is_available():
        _adapt_to_cpu(config)
    _wait_for_unique_name(config.get("experiment_name") or default_work_dir.name)
    try:
        return GuardedRunner.from_cfg(config)
    except (KeyError, TypeError) as error:  # an unknown type, or an unknown argument of one
        raise UserError(f"Cannot build {config.filename}: {error}. Check the config.") from error


def _wait_for_unique_name(stem: str) -> None:
    """Wait for a new timestamp: runners of one name share a logger, a hub and a log directory."""
    while MessageHub.check_instance_created(f"{stem}_{time.strftime('%Y%m%d_%H%M%S')}"):
        time.sleep(0.05)


@contextmanager
def _convert_data_assertions() -> Iterator[None]:
    """Turn MMSeg's assertions about the input data into errors that name the fix."""
    try:
        yield
    except AssertionError as error:
        if "image size in a batch should be the same" in str(error):
            raise UserError(
                "A validation or test batch contains images of different sizes, which MMSeg cannot "
                "stack. Pass --cfg-options val_dataloader.batch_size=1 test_dataloader.batch_size=1"
                " (and --resume, to continue a training run)."
            ) from error
        _, separator, path = str(error).strip().rpartition("failed to load image: ")
        if not separator:
            raise
        raise UserError(
            f"{path} is damaged. Run `mmseg-boundary check` to list all damaged files."
        ) from error


def _add_hooks(config: Config) -> None:
    """Add the hooks that the config's components need, unless it lists them."""
    hooks = dict(_DEFAULT_HOOKS)
    if requires_preparation(config):
        hooks["prepare_data"] = "PrepareDataHook"
    else:
        hooks["prepare_data"] = "PixelFormatHook"
    present = [hook.get("type") for hook in config.get("custom_hooks") or []]
    added = {key: {"type": name} for key, name in hooks.items() if name not in present}
    config.default_hooks = {**added, **(config.get("default_hooks") or {})}


def _adapt_to_cpu(config: Config) -> None:
    """Replace SyncBN and the default DDP arguments, which need a GPU."""
    for node in iterate_nodes(config.model):
        if node.get("type") == "SyncBN":
            node["type"] = "BN"
    if is_distributed() and not config.get("model_wrapper_cfg"):
        config.model_wrapper_cfg = {
            "type": "MMDistributedDataParallel",
            "device_ids": None,
            "broadcast_buffers": False,
            "find_unused_parameters": config.get("find_unused_parameters", False),
        }


def _configure_precision(wrapper: dict[str, Any], amp: bool) -> None:
    """Apply `--amp` to the `optim_wrapper` config, or fall back to float32 on a CPU."""
    wrapper_type = wrapper.get("type", "OptimWrapper")
    has_amp_wrapper = wrapper_type in ("AmpOptimWrapper", AmpOptimWrapper)
    dtype = select_amp_dtype(get_device())
    if (amp or has_amp_wrapper) and dtype is None:
        print_log("Mixed precision needs a GPU. Training in float32.", "current")
        if has_amp_wrapper:
            wrapper["type"] = "OptimWrapper"
            for name in _AMP_ARGUMENTS:
                wrapper.pop(name, None)
    elif amp and wrapper_type == "OptimWrapper" and dtype == torch.bfloat16:
        wrapper["type"] = "BFloat16OptimWrapper"
    elif amp and wrapper_type == "OptimWrapper":
        wrapper.update(type="AmpOptimWrapper", loss_scale="dynamic")
    elif amp and not has_amp_wrapper and wrapper_type != "BFloat16OptimWrapper":
        raise UserError(f"--amp needs optim_wrapper.type='OptimWrapper', not {wrapper_type!r}.")


def _accelerate_model(runner: Runner, amp: bool, compile: bool) -> None:
    """Apply `--amp` to the predictions of the runner's model, and `--compile` to all of it."""
    dtype = select_amp_dtype(get_device())
    if amp and dtype is not None:
        enable_inference_autocast(runner.model, dtype)
    if compile:
        compile_model(runner.model)


def train_model(
    config: Config, work_dir: str | Path | None = None, amp: bool = False, compile: bool = False
) -> Runner:
    """Train the model of `config`.

    Args:
        config: the config, which is modified in place.
        work_dir: overrides the config's `work_dir`.
        amp: whether to train and validate in mixed precision, if there is a GPU.
        compile: whether to compile the model with `torch.compile`.

    Returns:
        The runner, after the last iteration.
    """
    # Missing or invalid data is reported before anything is downloaded.
    validate_splits(config, ["train", "val"] if config.get("val_dataloader") else ["train"])
    wrapper = config.optim_wrapper
    _configure_precision(wrapper, amp)
    optimizer = wrapper.get("optimizer", {})
    is_fusable = optimizer.get("type") in ("Adam", "AdamW") and "foreach" not in optimizer
    if is_fusable and torch.__version__ >= "2.4":
        optimizer.setdefault("fused", True)  # the same update in one pass over the weights
    runner = build_runner(config, work_dir)
    _accelerate_model(runner, amp, compile)
    runner.register_hook(MergedGroupsHook())
    if get_device() == "cpu":
        runner.register_hook(FrozenWeightsHook())
    with _convert_data_assertions(), guard_runner_outputs(runner, "val"):
        runner.train()
    return runner


def _wrap_for_tta(config: Config) -> dict[str, Any]:
    """Return the config of the model that merges the views of test-time augmentation."""
    if config.model.get("type") == "UncertaintyModel":
        return config.model
    wrapper = config.get("tta_model", {"type": "SegTTAModel"})
    metric_types = [node.get("type") for node in iterate_nodes(config.get("test_evaluator"))]
    reads_logits = "OODMetric" in metric_types or "CalibrationMetric" in metric_types
    if reads_logits and wrapper.get("type") == "SegTTAModel":  # it keeps the last view's logits
        wrapper = {"type": "UncertaintyModel"}
    return {**wrapper, "module": config.model}


def evaluate_checkpoint(
    config: Config,
    checkpoint: str | None,
    work_dir: str | Path | None = None,
    tta: bool = False,
    amp: bool = False,
    compile: bool = False,
) -> dict[str, Any]:
    """Evaluate a checkpoint on the test set of `config`.

    Args:
        config: the config, which is modified in place.
        checkpoint: a path or URL, or None for a model that loads its own weights.
        work_dir: overrides the config's `work_dir`.
        tta: whether to use the config's test-time augmentation.
        amp: whether to use mixed precision, if there is a GPU.
        compile: whether to compile the model with `torch.compile`.

    Returns:
        The metric values by name.
    """
    config.load_from = checkpoint
    config.resume = False
    if checkpoint:
        disable_pretrained_weights(config)
    if tta:
        config.test_dataloader.dataset.pipeline = get_tta_pipeline(config)
        config.model = _wrap_for_tta(config)
    validate_splits(config, ["test"])
    runner = build_runner(config, work_dir)
    _accelerate_model(runner, amp, compile)
    with _convert_data_assertions(), guard_runner_outputs(runner, "test"):
        return runner.test()
