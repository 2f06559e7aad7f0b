"""Skipping the gradients of weights that a config freezes with `lr_mult=0`."""

from __future__ import annotations

from typing import Any

from mmengine.dist import is_distributed
from mmengine.hooks import Hook
from mmengine.runner import Runner


class FrozenWeightsHook(Hook):
    """Clears `requires_grad` of such weights, wherever that leaves the results unchanged."""

    def before_train(self, runner: Runner) -> None:
        if _can_skip_gradients(runner):
            for group in runner.optim_wrapper.optimizer.param_groups:
                if group["lr"] == 0 and group.get("initial_lr", 0) == 0:
                    for parameter in group["params"]:
                        parameter.requires_grad_(False)


def _can_skip_gradients(runner: Any) -> bool:
    """Return whether the gradient of a weight whose learning rate starts at 0 has no effect."""
    wrapper = runner.optim_wrapper
    # DDP waits for every gradient, and clipping measures their norm.
    if is_distributed() or not hasattr(wrapper, "optimizer") or wrapper.clip_grad_kwargs:
        return False
    if not any(group["lr"] for group in wrapper.optimizer.param_groups):
        return False  # the loss must have a gradient
    # A checkpointed block gets no gradients unless its input requires one.
    if any(getattr(module, "with_cp", False) for module in runner.model.modules()):
        return False
    return not any(getattr(scheduler, "eta_min", 0) for scheduler in runner.param_schedulers or [])
