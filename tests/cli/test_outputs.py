"""Every writing command, rerun with changed inputs and run into a directory of foreign files."""

import io
import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from mmseg_boundary.analysis.offline import score_masks
from mmseg_boundary.analysis.runs import load_runs
from mmseg_boundary.apis import demo, study
from mmseg_boundary.cli import build_parser, run
from mmseg_boundary.fileio.class_table_io import load_class_table
from mmseg_boundary.fileio.synthetic import write_scenes

from ..helpers.processes import run_python
from ..helpers.upstream_project import write_project

READ_ONLY_COMMANDS = {"doctor", "check"}
MODEL = "config.py model.pth"
BOUNDARY_METRIC = "--cfg-options test_evaluator.type=BoundaryMetric"
TABLE = "--classes classes.csv"
FOG = "--condition fog --severity 1"
LOG_PATTERN = re.compile(r"^before_|\d{8}_\d{6}/|\.log$|(^|/)\.mmseg-boundary\.jsonl$")


@dataclass(frozen=True)
class Case:
    """A command line with `{out}`, and options that replace `first_options` in the second run.

    Attributes:
        results: a regular expression for the files whose bytes depend on the inputs alone.
        is_refused: whether the second run is expected to stop, and not to recompute.
    """

    command_line: str
    results: str = r"summary\.json$|\.png$"
    is_refused: bool = False
    first_options: str = ""
    second_options: str = ""


CASES = {
    "attach": Case(
        "attach config.py --out {out}/attached.py",
        r"\.py$",
        first_options="--thin pole",
        second_options="--thin car",
    ),
    "audit": Case(f"audit {MODEL} {FOG} --out {{out}}", is_refused=True),
    "blend": Case("blend model.pth other.pth --out {out}/blend.pth", r"\.pth$"),
    "calibrate": Case(f"calibrate {MODEL} --scores entropy --out {{out}}"),
    "compare": Case("compare record other_record --out {out}", r"summary\.json$|tables/"),
    "corrupt": Case(f"corrupt data/images {FOG} --out {{out}}", first_options="--severity 2"),
    "demo": Case("demo --out {out}", first_options="--steps 3", second_options="--steps 2"),
    "difficulty": Case("difficulty record other_record --out {out}", r"\.csv$"),
    "export": Case(f"export {MODEL} --out {{out}}/exported.pth", r"\.pth$"),
    "export onnx": Case(f"export {MODEL} --out {{out}}/exported.onnx", r"\.onnx$"),
    "finetune": Case(f"finetune {MODEL} --evidential --jobs 1 --out {{out}}", is_refused=True),
    "flicker": Case(f"flicker video/images video/masks {TABLE} --out {{out}}"),
    "init": Case(
        "init data --model tiny --seed 1 --classes classes.csv --out {out}/initial.py",
        r"\.py$",
        first_options="--max-iters 3",
    ),
    "predict": Case(f"predict {MODEL} data/images --out {{out}}", is_refused=True),
    "pseudo-label": Case(
        "pseudo-label config.py unlabeled --out {out} --cfg-options "
        "pseudo_label_teacher.model.backbone.encoders=[dino] "
        "pseudo_label_teacher.model.backbone.cell_size=4 "
        "pseudo_label_teacher.train_cfg.max_iters=1",
        is_refused=True,
    ),
    "report": Case("report record --out {out}"),
    "score": Case(f"score data/labels masks {TABLE} --out {{out}}"),
    "score-ood": Case(
        "score-ood dataset_AnomalyTrack scores --track anomaly --out {out}",
        first_options="--submit-as method",
    ),
    "study": Case("study config.py --seeds 0 --out {out}", is_refused=True),
    "targets": Case(
        "targets edges.py --out {out}", first_options="--previews 4", second_options="--previews 2"
    ),
    "test": Case(f"test {MODEL} --work-dir {{out}} {BOUNDARY_METRIC}"),
    "test --out": Case(f"test {MODEL} --out {{out}} {BOUNDARY_METRIC}"),
    "test --out IoUMetric": Case(f"test {MODEL} --out {{out}}"),
    "test --show-dir": Case(f"test {MODEL} --show-dir {{out}}"),
    "test-ood": Case(f"test-ood {MODEL} RoadAnomaly21 . --scores entropy --out {{out}}"),
    "train": Case(
        "train config.py --work-dir {out} --cfg-options val_evaluator.type=BoundaryMetric",
        r"summary\.json$",
        first_options="train_cfg.max_iters=4",
    ),
}


def save_mask(path, mask):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(mask.astype(np.uint8)).save(path)


def write_inputs(version):
    """Write every command's inputs. Version 1 has fewer images, and other weights and masks."""
    for directory in ("data", "masks", "scores", "video", "dataset_AnomalyTrack"):
        shutil.rmtree(directory, ignore_errors=True)
    project = write_project(Path.cwd(), image_count=4 - version)
    project.write_checkpoint(iterations=2 + 2 * version)
    project.write_checkpoint("other.pth", iterations=1)
    project.datasets[0]["pipeline"].insert(2, dict(type="LoadEdges", teacher=dict(prompt="labels")))
    project.write_config().rename("edges.py")
    del project.datasets[0]["pipeline"][2]
    project.write_config()
    Path("classes.csv").write_text("id,name\n0,road\n1,pole\n2,car\n")
    Path("scores").mkdir()
    rng = np.random.default_rng(version)
    for index in range(project.image_count):
        labels = project.get_class_indices(index)
        name = f"validation{index:04}"
        save_mask(f"masks/{index:03}.png", np.roll(labels, 1 + index + version, axis=1))
        save_mask(f"video/images/{index}.png", project.get_pixels(0))
        save_mask(
            f"video/masks/{index}.png", np.roll(project.get_class_indices(0), index * version)
        )
        save_mask(f"dataset_AnomalyTrack/images/{name}.png", project.get_pixels(index))
        save_mask(f"dataset_AnomalyTrack/labels_masks/{name}_labels_semantic.png", labels == 2)
        np.save(f"scores/{name}.npy", rng.random(labels.shape, np.float32) + 0.5 * (labels == 2))
    table = load_class_table("classes.csv")
    score_masks(project.label_directory, Path("masks"), table).save("record")
    score_masks(project.label_directory, project.label_directory, table).save("other_record")
    return project


def read_files(directory):
    """Return the bytes of each file but logs, archived runs and manifests, by relative path."""
    paths = {path.relative_to(directory).as_posix(): path for path in Path(directory).rglob("*")}
    return {
        name: path.read_bytes()
        for name, path in paths.items()
        if path.is_file() and not LOG_PATTERN.search(name)
    }


def normalize_content(name, content):
    """A checkpoint's bytes include the name of the temporary file that it was saved to."""
    if not name.endswith(".pth"):
        return content
    state_dict = torch.load(io.BytesIO(content), weights_only=True)["state_dict"]
    return {key: value.tolist() for key, value in state_dict.items()}


def read_miou(directory):
    return json.loads(Path(directory, "summary.json").read_text())["mIoU"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """Inputs in the current directory. Study runs execute in this process, and the demo is tiny."""

    def run_in_process(arguments, **_):
        return SimpleNamespace(returncode=run(arguments[3:]))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(study, "subprocess", SimpleNamespace(run=run_in_process))
    monkeypatch.setattr(demo, "write_scenes", lambda root: write_scenes(root, 2, 1, 1))
    monkeypatch.setattr(demo, "_AUDITED_IMAGE_COUNT", 1)
    monkeypatch.setattr("mmseg_boundary.apis.ood.main._should_calibrate", lambda inference: False)
    monkeypatch.setattr("mmseg_boundary.apis.audit.AUDITED_CONDITIONS", ["fog"])
    monkeypatch.setattr("mmseg_boundary.apis.audit.SEVERITIES", [1])
    return write_inputs(version=0)


@pytest.fixture
def run_command(cli):
    def run_and_check(command_line, expected_status=0):
        result = cli(*command_line.split())
        assert result.status == expected_status, result.err
        return result

    return run_and_check


def test_every_writing_command_has_test_case():
    (commands,) = (action.choices for action in build_parser()._actions if action.choices)
    tested = {case.command_line.split()[0] for case in CASES.values()}
    assert tested == set(commands) - READ_ONLY_COMMANDS


@pytest.mark.parametrize("name", CASES)
def test_rerun_has_no_stale_result_and_foreign_files_survive(name, run_command):
    case = CASES[name]
    if name == "pseudo-label":
        from ..helpers.tiny_encoders import write_dino  # skips the test without transformers

        write_dino("dino")
        save_mask("unlabeled/0.png", np.random.default_rng(0).integers(256, size=(48, 64, 3)))

    def run_case(directory, options, expected_status=0):
        command_line = case.command_line.format(out=directory)
        return run_command(f"{command_line} {options}", expected_status)

    def select_results(files):
        paths = [path for path in files if re.search(case.results, path)]
        return {path: normalize_content(path, files[path]) for path in paths}

    run_case("out", case.first_options)
    first_files = read_files("out")
    assert select_results(first_files)

    # Foreign files have the names of all outputs. Training alone moves them aside and goes on.
    for path in first_files:
        Path("foreign", path).parent.mkdir(parents=True, exist_ok=True)
        Path("foreign", path).write_text(f"foreign {path}")
    foreign_files = read_files("foreign")
    if name == "train":
        run_case("foreign", case.first_options)
        (archive,) = Path("foreign").glob("before_*")
        assert read_files(archive) | {"config.py": b"foreign config.py"} == foreign_files
        assert Path("foreign/config.py").read_text() == "foreign config.py"
    else:
        assert "foreign" in run_case("foreign", case.first_options, expected_status=2).err
        assert read_files("foreign") == foreign_files

    write_inputs(version=1)
    if case.is_refused:
        error = run_case("out", case.second_options, expected_status=2).err
        assert "error: out " in error
        assert read_files("out") == first_files
        return
    Path("out/notes.txt").write_text("notes")
    run_case("out", case.second_options)
    run_case("new", case.second_options)
    actual = read_files("out")
    expected = read_files("new")
    assert actual.pop("notes.txt") == b"notes"
    assert actual.keys() == expected.keys()
    assert select_results(actual) == select_results(expected) != select_results(first_files)


TRAIN = "train config.py --work-dir run --cfg-options val_evaluator.type=BoundaryMetric"


@pytest.mark.parametrize("test_directory", ["run", "run/test"])
def test_report_shows_training_after_test(run_command, test_directory):
    run_command(f"test {MODEL} --work-dir {test_directory} {BOUNDARY_METRIC}")
    run_command(f"report {test_directory} --out {test_directory}")
    tested_miou = read_miou(test_directory)
    run_command(TRAIN)
    run_command("report run --out report")
    assert read_miou("report") == read_miou("run/val/iter_2") != tested_miou
    assert not Path(test_directory, "report.html").exists()
    assert len(list(Path("run").glob("before_*/**/report.html"))) == 1


def test_report_shows_resumed_training_after_test(run_command):
    run_command(TRAIN)
    run_command(f"test config.py run/iter_2.pth --work-dir run {BOUNDARY_METRIC}")
    run_command(f"{TRAIN} train_cfg.max_iters=4 --resume")
    (reported_run,) = load_runs(["run"])
    assert reported_run.first.info["iteration"] == 4
    assert Path("run/iter_2.pth").exists()


def test_report_shows_shorter_run_after_one_without_checkpoint(run_command):
    run_command(f"{TRAIN} train_cfg.max_iters=4 default_hooks.checkpoint=None")
    assert not Path("run/last_checkpoint").exists()
    run_command(f"{TRAIN} randomness.seed=1")
    run_command("report run --out report")
    assert [path.name for path in Path("run/val").iterdir()] == ["iter_2"]
    assert read_miou("report") == read_miou("run/val/iter_2")


def test_study_evaluates_again_when_validation_labels_change(run_command, project):
    for index, path in enumerate(project.label_paths):
        save_mask(f"data/validation_labels/{path.name}", (project.get_class_indices(index) + 1) % 3)
    project.datasets[1]["data_prefix"]["seg_map_path"] = "validation_labels"
    project.write_config()
    command_line = "study config.py --seeds 0 --out study"
    run_command(command_line)
    first_miou = read_miou("study/val")
    checkpoint = Path("study/runs/config/seed_0/iter_2.pth")
    modification_time = checkpoint.stat().st_mtime_ns
    shutil.copytree("data/labels", "data/validation_labels", dirs_exist_ok=True)
    run_command(command_line)
    assert checkpoint.stat().st_mtime_ns == modification_time
    assert read_miou("study/val") == pytest.approx(project.validate(checkpoint), abs=0.01)
    assert read_miou("study/val") != first_miou


def test_study_rejects_changed_initial_checkpoint_until_run_is_deleted(run_command):
    command_line = "study config.py --seeds 0 --out study --cfg-options load_from=model.pth"
    run_command(command_line)
    shutil.copyfile("other.pth", "model.pth")
    assert "config/seed_0" in run_command(command_line, 2).err
    shutil.rmtree("study/runs/config/seed_0")
    run_command(command_line)


def test_audit_refuses_other_thin_classes(run_command):
    command_line = f"audit {MODEL} {FOG} --out audit"
    option = "--cfg-options test_dataloader.dataset.metainfo.thin_classes="
    run_command(f"{command_line} {option}[pole]")
    assert "thin classes" in run_command(f"{command_line} {option}[car]", 2).err
    Path("audit/.mmseg-boundary.jsonl").unlink()
    assert "thin classes" in run_command(f"{command_line} {option}[car]", 2).err


def test_changed_generator_is_detected(run_command, monkeypatch):
    from mmseg_boundary.analysis import conditions

    def write_generator(expression):
        monkeypatch.setattr(conditions, "_CONDITIONS", dict(builtin_conditions))
        Path("dim.py").write_text(
            "from mmseg_boundary.analysis.conditions import register_condition\n"
            f"register_condition('dim')(lambda image, severity, rng: {expression})\n"
        )

    builtin_conditions = dict(conditions._CONDITIONS)
    options = "--import dim.py --condition dim --severity 1"
    for divisor, audit_status in ((2, 0), (4, 2)):
        write_generator(f"image // {divisor}")
        run_command(f"corrupt data/images {options} --out dimmed")
        expected = np.asarray(Image.open("data/images/000.png")) // divisor
        np.testing.assert_array_equal(Image.open("dimmed/000.png"), expected)
        write_generator(f"image // {divisor}")
        result = run_command(f"audit {MODEL} {options} --out audit", audit_status)
    assert "generator of dim" in result.err


@pytest.mark.parametrize(
    ("command_line", "protected"),
    [
        (f"export {MODEL} --out other.pth", "other.pth"),
        (f"export {MODEL} --out model.pth", "model.pth"),
        (f"test {MODEL} --out masks", "masks"),
        (f"test {MODEL} --out masks {BOUNDARY_METRIC}", "masks"),
        (f"test {MODEL} --out data/labels", "data/labels"),
    ],
)
def test_checkpoints_and_labels_are_not_replaced(run_command, command_line, protected):
    files = read_files(".")
    assert protected in run_command(command_line, expected_status=2).err
    assert files.items() <= read_files(".").items()


def test_config_in_work_dir_is_kept_and_dump_is_refreshed(run_command):
    text = Path("config.py").read_text()
    run_command(f"test {MODEL} --work-dir .")
    assert Path("config.py").read_text() == text

    for seed in (5, 6):
        run_command(f"test {MODEL} --work-dir run --cfg-options randomness.seed={seed}")
    assert "seed=6" in Path("run/config.py").read_text()
    run_command("test run/config.py model.pth --work-dir run --cfg-options randomness.seed=7")
    assert "seed=6" in Path("run/config.py").read_text()


@pytest.mark.parametrize(
    "owner", ["calibrate", "difficulty", "flicker", "report", "score", "score-ood"]
)
def test_only_owning_command_reuses_directory_without_manifest(run_command, owner):
    def assert_other_commands_are_refused():
        for name in {"flicker", "score", "score-ood"} - {owner}:
            run_command(CASES[name].command_line.format(out="out"), expected_status=2)
        assert read_files("out") == files

    run_command(CASES[owner].command_line.format(out="out"))
    files = read_files("out")
    assert_other_commands_are_refused()
    Path("out/.mmseg-boundary.jsonl").unlink()
    assert_other_commands_are_refused()
    run_command(CASES[owner].command_line.format(out="out"))


def test_flicker_extends_record_and_next_score_removes_report(run_command):
    score_command = f"score video/masks video/masks {TABLE} --out run"
    run_command(score_command)
    run_command(CASES["flicker"].command_line.format(out="run"))
    assert {"mIoU", "flicker"} <= json.loads(Path("run/summary.json").read_text()).keys()
    run_command("report run --out run")
    run_command(score_command)
    assert read_files("run").keys() == {"record.npz", "summary.json"}


def test_two_ranks_replace_masks_of_earlier_test(run_command, tmp_path):
    run_command(f"test {MODEL} --out predictions")
    project = write_inputs(version=1)
    arguments = ["test", project.config_path, tmp_path / "model.pth"]
    arguments += ["--work-dir", tmp_path / "run", "--out", tmp_path / "predictions"]
    run_python("-m", "mmseg_boundary", *arguments, ranks=2, cwd=Path(__file__).parents[2])
    assert read_files("predictions").keys() == {"000.png", "001.png", "002.png"}
    expected = project.validate("model.pth")
    assert project.compute_miou("predictions") == pytest.approx(expected, abs=0.01)
