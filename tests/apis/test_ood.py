import json
import shutil
import zipfile

import numpy as np
import pytest
import torch
from mmcv.transforms import BaseTransform
from mmseg.registry import MODELS, TRANSFORMS

from mmseg_boundary.apis.train import evaluate_checkpoint
from mmseg_boundary.engine.checkpoint import read_checkpoint
from mmseg_boundary.engine.config import find_shipped_configs, load_config

from ..helpers.processes import run_python


def read_summary(directory):
    return json.loads((directory / "summary.json").read_text())


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """The demo's control, made evidential, with a KL ramp over iterations 4 to 8."""
    path = tmp_path_factory.mktemp("config") / "evidential.py"
    config = load_config("demo_control")
    loss = {"type": "EvidentialLoss", "kl_ramp": (4, 8), "kl_weight": 0.1}
    head = {"type": "EvidentialHead", "head": config.model.decode_head, "loss_decode": loss}
    config.model.decode_head = head
    config.tta_pipeline = load_config("resnet18_camvid_control").tta_pipeline
    config.dump(path)
    return path


@pytest.fixture(scope="module")
def ood_directory(cli, config, checkpoint, scenes, tmp_path_factory):
    """The `test-ood` output, with automatic calibration, of a non-evidential checkpoint."""
    output_directory = tmp_path_factory.mktemp("ood")
    options = "--data-root", scenes, "--out", output_directory
    result = cli("test-ood", config, checkpoint, "RoadAnomaly21", scenes, *options)
    assert result.status == 0, result.err
    return output_directory


@pytest.fixture
def benchmark_root(scenes, tmp_path):
    """Three labeled and two unlabeled images."""
    root = shutil.copytree(scenes / "dataset_AnomalyTrack", tmp_path / "track")
    image, label = (min((root / directory).iterdir()) for directory in ("images", "labels_masks"))
    for name in ("third", "open.1", "open.2"):
        shutil.copy(image, root / f"images/{name}.png")
    shutil.copy(label, root / "labels_masks/third_labels_semantic.png")
    return root


def test_novelty_is_primary_score_and_baselines_are_reported(ood_directory):
    metrics = read_summary(ood_directory)
    assert metrics["AuPRC"] == metrics["AuPRC/novelty"]
    for key in ("AuPRC/vacuity", "AUROC/standardised_max_logit", "meanF1", "deployed_TPR"):
        assert 0 <= metrics[key] <= 100
    assert 0 < read_summary(ood_directory / "calibration")["ECE"] < 100
    report = (ood_directory / "report.html").read_text()
    assert "Worst images" in report
    assert "object recall" in report


def test_two_ranks_match_single_process_metrics_and_submission(
    cli, config, checkpoint, ood_directory, benchmark_root
):
    command = [
        "test-ood",
        config,
        checkpoint,
        "RoadAnomaly21",
        benchmark_root,
        "--submit-as",
        "mine",
    ]
    command += ["--calibration", ood_directory / "calibration", "--all-components", "--out"]
    assert cli(*command, benchmark_root / "one").status == 0
    run_python("-m", "mmseg_boundary", *command, benchmark_root / "two", ranks=2)
    assert read_summary(benchmark_root / "two") == pytest.approx(
        read_summary(benchmark_root / "one"), abs=0.01
    )
    assert "3 labeled" in (benchmark_root / "two/report.html").read_text()
    with zipfile.ZipFile(benchmark_root / "two/submission.zip") as archive:
        assert len(archive.namelist()) == 5
        assert "anomaly_p/mine/AnomalyTrack-all/open.2.hdf5" in archive.namelist()


def test_batched_loop_matches_upstream_test_loop(
    cli, config, checkpoint, scenes, ood_directory, tmp_path
):
    calibration = str(ood_directory / "calibration")
    options = "--calibration", calibration, "--batch-size", 2, "--out", tmp_path / "batched"
    assert cli("test-ood", config, checkpoint, "RoadAnomaly21", scenes, *options).status == 0
    upstream = load_config(config)
    upstream.model = dict(type="UncertaintyModel", module=upstream.model, calibration=calibration)
    upstream.test_evaluator = dict(type="OODMetric", calibration=calibration)
    upstream.test_dataloader.dataset = dict(
        type="AnomalyDataset",
        benchmark="RoadAnomaly21",
        data_root=str(scenes),
        pipeline=upstream.test_dataloader.dataset.pipeline,
    )
    evaluate_checkpoint(upstream, str(checkpoint), tmp_path / "upstream")
    expected = read_summary(tmp_path / "upstream")
    assert read_summary(tmp_path / "batched") == pytest.approx(expected, abs=0.05)


@TRANSFORMS.register_module()
class ShiftValidationLabels(BaseTransform):
    """Changes the labels, and needs a field of the dataset."""

    def transform(self, results):
        assert "frame_id" in results
        return results | {"gt_seg_map": np.roll(results["gt_seg_map"], 20, 0)}


def test_calibration_with_custom_transforms_matches_upstream_test_loop(
    cli, checkpoint, scenes, tmp_path
):
    config = load_config("demo_control", scenes)
    steps = list(config.test_dataloader.dataset.pipeline)
    steps.insert(1, dict(type="ApplyCondition", condition="fog", severity=3))
    steps.insert(-1, dict(type="ShiftValidationLabels"))
    config.test_dataloader.dataset.pipeline = config.val_dataloader.dataset.pipeline = steps
    config.test_evaluator = dict(type="CalibrationMetric")
    config.dump(tmp_path / "config.py")
    options = "--frames", 1, "--out", tmp_path / "out"
    result = cli("calibrate", tmp_path / "config.py", checkpoint, *options)
    assert result.status == 0, result.err
    expected = evaluate_checkpoint(config, str(checkpoint), tmp_path / "upstream")
    actual = read_summary(tmp_path / "out")
    for key in ("ECE", "threshold/energy"):
        assert actual[key] == pytest.approx(expected[key], abs=0.01)


def test_uncalibrated_score_has_no_deployed_tpr(
    cli, config, checkpoint, scenes, ood_directory, tmp_path
):
    options = "--calibration", ood_directory / "calibration", "--out", tmp_path
    options += "--scores", "novelty", "mc_dropout"
    options += "--cfg-options", "model.decode_head.head.dropout_ratio=0.1"
    assert cli("test-ood", config, checkpoint, "RoadAnomaly21", scenes, *options).status == 0
    assert {"deployed_TPR", "AuPRC/mc_dropout"} <= read_summary(tmp_path).keys()
    assert "deployed_TPR/mc_dropout" not in read_summary(tmp_path)


@pytest.mark.parametrize("option", [["--tta"], ["--short-side", 64]])
def test_vacuity_is_primary_score_without_training_images(
    cli, config, checkpoint, scenes, tmp_path, option
):
    options = *option, "--data-root", tmp_path, "--out", tmp_path
    result = cli("test-ood", config, checkpoint, "RoadAnomaly21", scenes, *options)
    assert result.status == 0, result.err
    metrics = read_summary(tmp_path)
    assert metrics["AuPRC"] == metrics["AuPRC/vacuity"]
    assert "AuPRC/novelty" not in metrics


@pytest.mark.parametrize(
    ("benchmark", "options", "expected_text"),
    [
        ("Cityscapes", [], "RoadAnomaly21"),
        ("LostAndFound", [], "gtCoarse.zip"),
        ("RoadAnomaly21", ["--split", "test"], "validation, all"),
        ("RoadAnomaly21", ["--scores", "vacuity"], "EvidentialHead"),
        ("RoadAnomaly21", ["--scores", "novelty"], "classes.csv"),
        ("RoadAnomaly21", ["--tta"], "tta_pipeline"),
    ],
)
def test_invalid_arguments_exit_with_hint(
    cli, checkpoint, scenes, tmp_path, benchmark, options, expected_text
):
    options = *options, "--data-root", tmp_path, "--out", tmp_path
    result = cli("test-ood", "demo_control", checkpoint, benchmark, scenes, *options)
    assert result.status == 2
    assert expected_text in result.err


def test_resumed_kl_ramp_gives_identical_weights(cli, config, tiny, tmp_path):
    options = [*tiny, "train_cfg.max_iters=9", "default_hooks.checkpoint.interval=6"]
    options += ["default_hooks.logger.interval=1"]
    assert cli("train", config, "--work-dir", tmp_path, *options).status == 0
    uninterrupted = read_checkpoint(str(tmp_path / "iter_9.pth"))["state_dict"]
    (tmp_path / "iter_9.pth").unlink()
    (tmp_path / "last_checkpoint").write_text(str(tmp_path / "iter_6.pth"))
    assert cli("train", config, "--resume", "--work-dir", tmp_path, *options).status == 0
    resumed = read_checkpoint(str(tmp_path / "iter_9.pth"))["state_dict"]
    torch.testing.assert_close(resumed, uninterrupted, rtol=0, atol=0)
    log = "".join(path.read_text() for path in tmp_path.glob("*/*.log"))
    assert all(f" {name}: " in log for name in ("evidence", "wasserstein", "dice", "kl", "mse"))


@pytest.mark.parametrize("name", [name for name in find_shipped_configs() if "_paper_" in name])
def test_paper_configs_match_published_settings(name):
    config = load_config(name)
    with torch.device("meta"):
        head = MODELS.build(config.model.decode_head)
    loss = head.head.loss_decode
    assert (head.evidence_scale, loss.ramp.ends, loss.belief_weight) == (1, [40000, 48000], 0)
    assert head.activation == ("relu" if "deeplab" in name else "softplus")
    assert loss.order == (int(name[-1]) if name[-1].isdigit() else 1)
    assert config.train_dataloader.dataset.pipeline[2].crop_size == (512, 1024)


def test_benchmark_runs_in_upstream_test_loop(config, scenes, tmp_path):
    shipped = load_config("segformer_b1_evidential_ood", scenes, {"test_dataloader.num_workers": 0})
    shipped.model = load_config(config).model
    assert 0 < evaluate_checkpoint(shipped, None, tmp_path)["AuPRC/vacuity"] <= 100
