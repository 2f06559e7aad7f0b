"""Check the manual's lists, links and commands, and run the README and the tutorial."""

import argparse
import ast
import json
import re
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from mmseg import registry

from mmseg_boundary.apis import study
from mmseg_boundary.cli import build_parser, run
from mmseg_boundary.engine.config import find_shipped_configs, load_config
from mmseg_boundary.fileio.builtin_classes import CAMVID
from mmseg_boundary.fileio.images import write_image
from mmseg_boundary.fileio.synthetic import generate_street_scene
from mmseg_boundary.fileio.video import write_video

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
MANUAL_PAGES = sorted((ROOT / "docs").glob("*.md"))
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
LAUNCHERS = r"(mmseg-boundary |python tools/(?=\w+\.py)|torchrun .* -m mmseg_boundary )"
SHELL_LANGUAGES = ("bash", "sh")
SHORTENING_OPTIONS = {
    "init": ["--model", "tiny", "--max-iters", "2"],
    "finetune": ["--jobs", "1", "--teacher", "labels"],  # one in-process run at a time; no SAM
}

parametrize_pages = pytest.mark.parametrize(
    "page", [README, ROOT / "CHANGELOG.md", *MANUAL_PAGES], ids=lambda page: page.name
)


@pytest.fixture
def in_process_study(monkeypatch):
    def run_in_process(arguments, **_):
        return SimpleNamespace(returncode=run(arguments[3:]))

    monkeypatch.setattr(study, "subprocess", SimpleNamespace(run=run_in_process))


def split_shell_lines(code):
    """Return the commands of a shell block, with continuations joined and comment lines removed."""
    lines = code.replace("\\\n", " ").splitlines()
    return [line for line in lines if shlex.split(line, comments=True)]


def parse_cli_arguments(line):
    """Return the `mmseg-boundary` arguments equivalent to `line`, or None for another program."""
    launcher = re.match(LAUNCHERS, line)
    if not launcher:
        return None
    command, *arguments = shlex.split(line[launcher.end() :], comments=True)
    return [command.removesuffix(".py"), *arguments]


def read_reference_names(heading):
    """Return the first word of each code span in the first table column under `heading`."""
    section = (ROOT / "docs/reference.md").read_text().split(f"\n## {heading}\n")[1]
    cells = re.findall(r"^\| (`.*?`) \|", section.split("\n## ")[0], re.MULTILINE)
    return {code.split()[0] for cell in cells for code in re.findall("`(.+?)`", cell)}


def list_anchors(page):
    headings = re.findall("^#+ (.+)", CODE_BLOCK.sub("", page.read_text()), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_reference_lists_every_command():
    actions = build_parser()._actions
    (subparsers,) = (action for action in actions if isinstance(action, argparse._SubParsersAction))
    assert read_reference_names("Commands") == set(subparsers.choices)


def test_reference_lists_every_registered_name():
    registered_names = {
        name
        for registry_name in registry.__all__
        for name, component in getattr(registry, registry_name).module_dict.items()
        if component.__module__.startswith("mmseg_boundary.")
    }
    assert read_reference_names("Registered names") == registered_names


def test_readme_links_every_page():
    linked_pages = set(re.findall(r"\(docs/(.+?\.md)", README.read_text()))
    assert linked_pages == {page.name for page in MANUAL_PAGES}


@parametrize_pages
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / (target or page.name)
        assert path.exists()
        if anchor:
            assert anchor in list_anchors(path)


@parametrize_pages
def test_commands_parse_and_package_imports_resolve(page):
    for language, code in CODE_BLOCK.findall(page.read_text()):
        if language in SHELL_LANGUAGES:
            for arguments in filter(None, map(parse_cli_arguments, split_shell_lines(code))):
                assert build_parser().parse_args(arguments).run
        elif language == "python":
            for node in ast.parse(code).body:
                if isinstance(node, ast.ImportFrom) and node.module.startswith("mmseg_boundary"):
                    exec(ast.unparse(node), {})


def test_custom_dataset_config_passes_check(cli, scenes, tmp_path):
    blocks = dict(CODE_BLOCK.findall((ROOT / "docs/data.md").read_text()))
    config_path = tmp_path / "custom.py"
    config_path.write_text(blocks["python"].replace("classes=2", "classes=9"))
    result = cli("check", config_path, "--data-root", scenes)
    assert result.status == 0, result.err
    assert "No problem" in result.out

    config = load_config(config_path)
    assert "LoadAnnotations" not in str(config.tta_pipeline)
    assert config.param_scheduler[-1].end == config.train_cfg.max_iters


class ReadmeWorkspace:
    """The files that the README refers to, made from generated scenes and one tiny config."""

    def __init__(self, cli, scenes):
        ids = np.zeros(256, np.uint8)
        ids[:9] = 23, 11, 7, 8, 21, 26, 17, 20, 24  # arbitrary Cityscapes ids
        samples = [[array[::2, ::2] for array in generate_street_scene(seed)] for seed in range(2)]
        for index, (image, labels) in enumerate(samples):
            for split in ("train", "val"):
                name = f"{split}/city/city_{index:06}"
                write_image(Path(f"data/cityscapes/leftImg8bit/{name}_leftImg8bit.png"), image)
                write_image(Path(f"data/cityscapes/gtFine/{name}_gtFine_labelIds.png"), ids[labels])
            write_image(Path(f"predictions/city/city_{index:06}.png"), np.roll(ids[labels], 1))
        write_image(Path("image.png"), image)
        write_image(Path("data/unlabeled/image.png"), image)
        write_video(Path("drive.mp4"), [image for image, _ in samples], 10)
        shutil.copytree(scenes / "dataset_AnomalyTrack", "data/smiyc/dataset_AnomalyTrack")
        shutil.copytree(scenes, "data/street", ignore=shutil.ignore_patterns("dataset_*"))

        self.config = load_config("demo_control", options={"model.decode_head.num_classes": 19})
        self.config.train_cfg.max_iters = 2
        self.config.train_dataloader.batch_size = 2
        for mode, split in (("train", "train"), ("val", "val"), ("test", "val")):
            dataloader = self.config[f"{mode}_dataloader"]
            dataloader.dataset = {
                "type": "CityscapesLabelIdsDataset",
                "pipeline": dataloader.dataset.pipeline,
                "data_root": str(Path("data/cityscapes").absolute()),
                "split": split,
            }
        assert cli("train", self.resolve_argument("CONFIG"), "--work-dir", "trained").status == 0

    def resolve_argument(self, argument):
        """Substitute the tiny config or its checkpoint for one that no command has written."""
        path = Path(argument)
        if path.is_file():
            return argument
        if argument == "CONFIG" or argument in find_shipped_configs() or path.suffix == ".py":
            assert path.parent.name != "configs" or (ROOT / path).is_file()
            self.config.dump(f"{path.stem}.py")
            return f"{path.stem}.py"
        if argument == "CHECKPOINT" or path.suffix == ".pth":
            return str((path.parent if path.parent.name else Path("trained")) / "iter_2.pth")
        return argument


def test_readme_commands_run(cli, scenes, tmp_path, monkeypatch, in_process_study):
    """Run the blocks in order in one directory. A `make` target only has to exist."""
    pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    workspace = ReadmeWorkspace(cli, scenes)
    executed_commands = set()
    for language, code in CODE_BLOCK.findall(README.read_text()):
        if language == "python":
            string_literal = re.compile(r'(?<=")[\w./]+(?=")')
            exec(string_literal.sub(lambda match: workspace.resolve_argument(match[0]), code), {})
        if language not in SHELL_LANGUAGES:
            continue
        for line in split_shell_lines(code):
            arguments = parse_cli_arguments(line)
            if not arguments:
                program, target, *_ = line.split()
                is_target = f"\n{target}:" in (ROOT / "Makefile").read_text()
                assert program == "pip" or (program == "make" and is_target), line
                continue
            command, *options = (
                argument if previous in (None, "--out") else workspace.resolve_argument(argument)
                for previous, argument in zip([None, *arguments], arguments, strict=False)
            )
            options += SHORTENING_OPTIONS.get(command, ())
            if command == "demo":
                options += ["--steps", "2"]
            result = cli(command, *options)
            assert result.status == 0, f"{line}\n{result.err}"
            executed_commands.add(command)
    assert {"init", "finetune", "train", "score", "compare"} <= executed_commands


def test_tutorial_commands_run(cli, tmp_path, monkeypatch, in_process_study):
    """Run the blocks as written, on generated scenes in CamVid's layout and with a tiny model."""
    pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    names = ["sky", "building", "road", "pavement", "tree", "car", "pole", "sign", "pedestrian"]
    ids = np.array([CAMVID.get_id(CAMVID.index(name)) for name in names], np.uint8)
    for seed in range(6):
        image, labels = generate_street_scene(seed)
        write_image(Path(f"data/CamVid/train/{seed}.png"), image)
        write_image(Path(f"data/CamVid/trainannot/{seed}.png"), ids[labels])
    text = (ROOT / "docs/tutorial.md").read_text().replace("iter_800.pth", "iter_2.pth")
    for language, code in CODE_BLOCK.findall(text):
        if language == "python":
            exec(code, {})
            continue
        for line in split_shell_lines(code):
            command, *options = parse_cli_arguments(line)
            result = cli(command, *options, *SHORTENING_OPTIONS.get(command, ()))
            assert result.status == 0, f"{line}\n{result.err}"

    assert Path("report/report.html").is_file()
    summary = json.loads(Path("finetuned/val/summary.json").read_text())
    assert {"start/IoU/LampPost", "boundary/delta/thin_mIoU"} <= summary.keys()
    assert len(list(Path("predictions/masks").glob("*.png"))) == 6
    assert Path("deploy/model.onnx").is_file()
