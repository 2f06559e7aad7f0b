"""Skipped gradients, against training that computes them all."""

import pytest
import torch

from mmseg_boundary.apis.train import train_model
from mmseg_boundary.engine.config import load_config
from mmseg_boundary.engine.optimizers.frozen_weights import FrozenWeightsHook


@pytest.mark.skipif(torch.cuda.is_available(), reason="the hook is for CPUs")
@pytest.mark.parametrize(
    ("options", "is_skipped"),
    [
        ({}, True),
        ({"optim_wrapper.clip_grad": {"max_norm": 0.01}}, False),
        ({"param_scheduler": [{"type": "PolyLR", "eta_min": 1e-3, "by_epoch": False}]}, False),
        ({"optim_wrapper.optimizer.lr": 0.0}, False),
        ({"model.backbone.with_cp": True}, False),
    ],
)
def test_weights_match_training_with_all_gradients(
    scenes, tmp_path, monkeypatch, options, is_skipped
):
    def train(name):
        config = load_config("demo_control", scenes, {"train_cfg.max_iters": 3, **options})
        config.train_dataloader.batch_size = 2
        config.val_cfg = config.val_dataloader = config.val_evaluator = None
        config.optim_wrapper.paramwise_cfg = {"custom_keys": {"backbone.stem": {"lr_mult": 0.0}}}
        return train_model(config, tmp_path / name).model

    actual = train("actual")
    monkeypatch.setattr(FrozenWeightsHook, "before_train", lambda *_: None)
    expected = train("expected")

    assert actual.backbone.stem[0].weight.requires_grad != is_skipped
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)
