"""`pseudo-label`, training on its results, and the other commands on the teacher."""

import csv
import json
import shutil
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from PIL import Image

from mmseg_boundary.apis import study
from mmseg_boundary.apis.pseudo_label.teacher_config import build_teacher_config
from mmseg_boundary.apis.pseudo_label.writer import PseudoLabelWriter, write_mask
from mmseg_boundary.engine.config import build_dataset, load_config
from mmseg_boundary.fileio.class_table_io import load_class_table
from mmseg_boundary.fileio.images import read_image, write_image
from mmseg_boundary.fileio.masks import read_mask
from mmseg_boundary.fileio.pseudo_label_index import read_index
from mmseg_boundary.fileio.synthetic import generate_street_scene
from mmseg_boundary.fileio.video import write_video

from ..helpers.processes import run_python
from ..helpers.tiny_encoders import build_teacher_options, write_dino, write_sam2
from ..helpers.upstream_project import draw_scene, write_project

NEW_NAMES = ["clip.mp4/000000", "clip.mp4/000004", "new_0", "new_1", "subdirectory/new_2"]


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    root = tmp_path_factory.mktemp("encoders")
    return [write_dino(root / "dino"), write_sam2(root / "sam")]


@pytest.fixture(scope="module")
def run(cli, scenes, encoders, tmp_path_factory):
    """A finished run on new images, mixed with disguised copies of the config's own."""
    root = tmp_path_factory.mktemp("pseudo_label")
    images = root / "images"
    for seed, name in enumerate(NEW_NAMES[2:], 100):
        write_image(images / f"{name}.png", generate_street_scene(seed)[0])
    val_paths = sorted((scenes / "images/val").iterdir())
    shutil.copy(val_paths[0], images / "renamed.png")
    write_image(images / "reencoded.jpg", read_image(val_paths[1]))
    write_image(images / "resized.png", cv2.resize(read_image(val_paths[2]), None, fx=1.5, fy=1.5))
    shutil.copy(scenes / "images/train/scene_000.png", images / "labeled.png")
    frames = [
        generate_street_scene(200)[0],
        read_image(val_paths[3]),
        generate_street_scene(201)[0],
    ]
    write_video(images / "clip.mp4", [frame for frame in frames for _ in range(2)], 10)
    options = ["--data-root", scenes, "--cfg-options", *build_teacher_options(encoders)]
    arguments = ["--frame-step", 2, *options]
    result = cli("pseudo-label", "demo_control", images, "--out", root / "out", *arguments)
    assert result.status == 0, result.err
    return SimpleNamespace(
        images=images,
        directory=root / "out",
        config=root / "out/teacher.py",
        checkpoint=root / "out/teacher/iter_2.pth",
        options=options,
        arguments=arguments,
        output=result.out,
    )


def read_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def read_masks(directory):
    samples = read_index(directory).samples
    return {sample.id: np.asarray(Image.open(sample.label)) for sample in samples}


def test_images_of_the_splits_are_recognized_by_content(run):
    reasons = {row["name"]: row["reason"] for row in read_rows(run.directory / "skipped.csv")}
    held_out = ["clip.mp4/000002", "reencoded", "renamed", "resized"]
    assert reasons == dict.fromkeys(held_out, "in val") | {"labeled": "in train"}
    assert list(read_masks(run.directory)) == NEW_NAMES
    assert len(list(run.directory.glob("masks/**/*.png"))) == len(NEW_NAMES)


def test_ranking_previews_and_metrics_are_written(run):
    rows = read_rows(run.directory / "ranking.csv")
    priorities = [float(row["priority"]) for row in rows]
    assert sorted(row["name"] for row in rows) == NEW_NAMES
    assert priorities == sorted(priorities, reverse=True)
    assert sum(priorities) == pytest.approx(1, abs=1e-4)
    assert all((run.directory / f"previews/{name}.jpg").exists() for name in NEW_NAMES)
    summary = json.loads((run.directory / "val/summary.json").read_text())
    assert f"mIoU {summary['mIoU']:.2f}" in run.output


def test_rerun_labels_only_changed_images_and_refuses_other_settings(
    cli, run, tmp_path, monkeypatch
):
    images = shutil.copytree(run.images, tmp_path / "images")
    directory = shutil.copytree(run.directory, tmp_path / "out")
    write_image(images / "new_0.png", generate_street_scene(300)[0])
    (images / "new_1.png").write_bytes(b"truncated")
    (directory / "masks/clip.mp4/000004.png").unlink()
    kept_paths = [directory / "teacher/iter_2.pth", directory / "masks/subdirectory/new_2.png"]
    kept_paths += [directory / "val/summary.json"]
    paths = [*kept_paths, directory / "masks/new_0.png"]
    times = [path.stat().st_mtime_ns for path in paths]
    command = ["pseudo-label", "demo_control", images, "--out", directory, *run.arguments]

    result = cli(*command)

    assert result.status == 2 and "new_1.png" in result.err
    assert [path.stat().st_mtime_ns == at for path, at in zip(paths, times, strict=True)] == [
        *[True] * 3,
        False,
    ]
    assert list(read_masks(directory)) == [name for name in NEW_NAMES if name != "new_1"]
    assert not (directory / "masks/new_1.png").exists()

    monkeypatch.delattr(PseudoLabelWriter, "find_result")  # nothing below may need it
    assert "new_1.png" in cli(*command).err
    for option, name in [
        (["--min-confidence", 0.5], "min_confidence"),
        (["pseudo_label_teacher.randomness.seed=1"], "teacher config"),
        (["train_dataloader.dataset.indices=4"], "training set"),
    ]:
        result = cli(*command, *option)
        assert result.status == 2 and name in result.err
    assert len(read_masks(directory)) == len(NEW_NAMES) - 1


def test_fitted_teacher_voids_exactly_the_unconfident_pixels_of_predict(cli, run, tmp_path):
    image_path = run.images / "new_0.png"
    arguments = [run.checkpoint, image_path, "--save", "probabilities"]
    assert cli("predict", run.config, *arguments, "--out", tmp_path / "predicted").status == 0
    confidence = np.load(tmp_path / "predicted/probabilities/new_0.npy").astype(float).max(0)
    threshold = np.median(confidence)
    arguments = ["--checkpoint", run.checkpoint, "--min-confidence", threshold]
    arguments += ["--cfg-options", "val_dataloader=None"]

    result = cli("pseudo-label", run.config, image_path, "--out", tmp_path / "out", *arguments)

    assert result.status == 0, result.err
    predicted = np.asarray(Image.open(tmp_path / "predicted/masks/new_0.png"))
    expected = np.where(confidence >= threshold, predicted, 255)
    is_clear = np.abs(confidence - threshold) > 2e-4  # the saved probabilities are float16
    assert {255} < set(np.unique(expected[is_clear]))
    np.testing.assert_array_equal(
        read_masks(tmp_path / "out")["new_0"][is_clear], expected[is_clear]
    )
    assert not (tmp_path / "out/teacher").exists()


def test_two_ranks_fit_and_share_the_images(run, tmp_path):
    arguments = ["demo_control", run.images, "--out", tmp_path, *run.arguments]
    run_python("-m", "mmseg_boundary", "pseudo-label", *arguments, ranks=2)
    assert list(read_masks(tmp_path)) == NEW_NAMES
    assert read_rows(tmp_path / "skipped.csv") == read_rows(run.directory / "skipped.csv")


def test_audit_and_onnx_export_run_on_the_teacher(cli, run, tmp_path):
    pytest.importorskip("onnxruntime")
    result = cli("export", run.config, run.checkpoint, "--out", tmp_path / "teacher.onnx")
    assert result.status == 0, result.err
    result = cli("export", run.config, run.checkpoint, "--out", tmp_path / "plain.pth")
    assert result.status == 2 and "FoundationSegmentor" in result.err
    arguments = ["--condition", "fog", "--frames", 1, "--out", tmp_path / "audit"]
    result = cli("audit", run.config, run.checkpoint, *arguments)
    assert result.status == 0, result.err


@pytest.mark.parametrize(
    "loader, labels",
    [("tifffile", "reduce_zero_label"), ("grey", "sparse_ids"), ("rgb", "ignore_index_0")],
)
def test_attach_then_train_learns_from_masks_in_the_dataset_ids(
    cli, encoders, tmp_path, monkeypatch, loader, labels
):
    monkeypatch.chdir(tmp_path)
    project = write_project(tmp_path, loader, labels, image_count=6)
    train_set, val_set, test_set = project.datasets
    train_set["indices"] = [0, 1]
    val_set["indices"] = [2]
    test_set["indices"] = [3]
    project.write_config()
    options = [
        *build_teacher_options(encoders[:1], 40),
        "pseudo_label_teacher.param_scheduler=None",
    ]
    options += ["pseudo_label_teacher.optim_wrapper.optimizer.lr=0.03"]
    arguments = ["--unlabeled", project.data_root, "--out", "semi.py", "--cfg-options", *options]
    result = cli("attach", project.config_path, *arguments)
    assert result.status == 0, result.err

    result = cli("train", "semi.py", "--work-dir", "run")

    assert result.status == 0, result.err
    assert (tmp_path / "run/iter_2.pth").exists()
    dataset = build_dataset(load_config("semi.py"), "train")
    image_paths = [dataset.get_data_info(index)["img_path"] for index in range(len(dataset))]
    assert image_paths == [str(project.image_paths[index]) for index in (0, 1, 4, 5)]
    loaded = dataset[3]["data_samples"].gt_sem_seg.data[0].numpy()
    is_labeled = draw_scene(5)[1] >= 0
    assert (loaded == project.get_class_indices(5))[is_labeled].mean() > 0.9


def test_refine_fills_gaps_lists_errors_and_replaces_training_labels(
    cli, encoders, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    project = write_project(tmp_path, image_count=5)
    train_set, val_set, test_set = project.datasets
    train_set["indices"] = [0, 1, 2, 3]
    val_set["indices"] = test_set["indices"] = [4]
    fine = [read_image(path)[..., 0] for path in project.label_paths]
    for index, path in enumerate(project.label_paths[:4]):
        coarse = fine[index].copy()
        coarse[:, 20:24] = 255
        if index == 1:
            coarse[:12, :12] = (coarse[6, 6] + 1) % 3
        Image.fromarray(coarse).save(path)
    config = load_config(project.write_config())
    dataset = config.train_dataloader.dataset
    config.train_dataloader.dataset = dict(
        type="PseudoLabeledDataset", dataset=dataset, refine=True, directory="refined"
    )
    config.dump("refined.py")
    options = ["--cfg-options", *build_teacher_options(encoders[:1], 40)]
    options += ["pseudo_label_teacher.param_scheduler=None"]
    options += ["pseudo_label_teacher.optim_wrapper.optimizer.lr=0.03"]

    result = cli("pseudo-label", project.config_path, "--refine", "--out", "refined", *options)

    assert result.status == 0, result.err
    masks = list(read_masks(tmp_path / "refined").values())
    assert (np.equal(masks, fine[:4])[..., 20:24]).mean() > 0.85
    worst = read_rows(tmp_path / "refined/label_errors.csv")[0]
    assert worst["label_file"] == str(project.label_paths[1])
    assert int(worst["x"]) < 6 < int(worst["x"]) + int(worst["width"])
    result = cli("train", "refined.py", "--work-dir", "run", *options)
    assert result.status == 0, result.err
    dataset = build_dataset(load_config("refined.py"), "train")
    assert len(dataset) == 4
    assert "refined/masks" in dataset.get_data_info(3)["seg_map_path"]
    result = cli("pseudo-label", "refined.py", "--tolerance", 5, *options)
    assert result.status == 2 and "tolerance" in result.err


def test_study_runs_do_not_relabel_without_held_out_splits(cli, run, scenes, tmp_path, monkeypatch):
    def run_in_process(command, **_):
        return SimpleNamespace(returncode=cli(*command[3:]).status)

    monkeypatch.setattr(study, "subprocess", SimpleNamespace(run=run_in_process))
    directory = shutil.copytree(run.directory, tmp_path / "labels")
    config = load_config("demo_control", scenes, {"train_cfg.max_iters": 1})
    config.train_dataloader.dataset = dict(
        type="PseudoLabeledDataset",
        dataset=config.train_dataloader.dataset,
        images=str(run.images),
        directory=str(directory),
        frame_step=2,
    )
    config.dump(tmp_path / "arm.py")
    arguments = ["--seeds", 0, "--out", tmp_path / "study", *run.options]

    result = cli("study", tmp_path / "arm.py", *arguments)

    assert result.status == 0, result.err
    assert list(read_masks(directory)) == NEW_NAMES


def test_invalid_input_is_refused_before_fitting(cli, run, scenes, tmp_path):
    for arguments, expected in [
        ([tmp_path / "missing", "--out", tmp_path / "out"], "missing"),
        ([run.images, "--out", tmp_path / "out", "--min-confidence", 1.5], "1.5"),
        ([run.images, "--out", run.images.parent], "inside"),
        ([run.images], "--out"),
        ([run.images, "--refine", "--out", tmp_path / "out"], "refine"),
        ([run.images, "--tolerance", 3, "--out", tmp_path / "out"], "tolerance"),
        (["--refine", "--out", scenes], "inside"),
    ]:
        result = cli("pseudo-label", "demo_control", *arguments, *run.options)
        assert result.status == 2 and expected in result.err
    assert not list(tmp_path.iterdir())


def test_shipped_camvid_teacher_equals_the_derived_one(shared):
    data_root = shared / "data/CamVid"
    derived = build_teacher_config(load_config("resnet18_camvid_control", data_root)).to_dict()
    shipped = load_config("teacher_camvid", data_root).to_dict()
    for key in ("model", "optim_wrapper", "param_scheduler", "train_dataloader"):
        assert derived[key] == shipped[key]
    assert derived["train_cfg"]["max_iters"] == shipped["train_cfg"]["max_iters"]


def test_shipped_cityscapes_configs_agree_with_the_derived_teacher(tmp_path):
    for split in ("train", "val"):
        name = f"{split}/city/city_000000_000000"
        write_image(
            tmp_path / f"leftImg8bit/{name}_leftImg8bit.png", np.zeros((1024, 2048, 3), np.uint8)
        )
        write_image(
            tmp_path / f"gtFine/{name}_gtFine_labelIds.png", np.full((1024, 2048), 7, np.uint8)
        )
    for path in list(tmp_path.glob("*/train/city/*.png")):  # too many images for augmentation
        for index in range(1, 151):
            path.with_name(path.name.replace("000000", f"{index:06}", 1)).hardlink_to(path)
    derived = build_teacher_config(load_config("segformer_b1_pseudo_labels", tmp_path)).to_dict()
    shipped = load_config("teacher_cityscapes", tmp_path).to_dict()
    for key in ("model", "optim_wrapper", "train_dataloader"):
        assert derived[key] == shipped[key]


def test_color_only_class_table_gets_color_masks(tmp_path):
    (tmp_path / "classes.csv").write_text("name,r,g,b\nroad,9,9,200\npole,200,9,9\nvoid,1,2,3\n")
    table = load_class_table(tmp_path / "classes.csv")
    indices = np.array([[0, 1, 255]], np.uint8)
    write_mask(tmp_path / "mask.png", indices, table)
    np.testing.assert_array_equal(read_mask(tmp_path / "mask.png", table), indices)
