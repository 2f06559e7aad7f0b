"""`calibrate` and `test-ood`: out-of-distribution (OOD) detection with any checkpoint."""

from __future__ import annotations

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import Any

from ..utils.errors import UserError
from .arguments import add_command, add_config_arguments, load_config_from_args
from .predict import add_inference_arguments


def add_calibrate_command(commands: Any) -> ArgumentParser:
    summary = "fit the novelty score, and measure ECE and thresholds"
    parser = add_command(commands, "calibrate", summary, run_calibrate_command)
    _add_shared_arguments(parser)
    add = parser.add_argument
    add("--fpr", type=float, default=0.01, help="the target false positive rate (default: 0.01)")
    add(
        "--frames",
        type=int,
        default=64,
        metavar="N",
        help="training images to fit on (default: 64)",
    )
    return parser


def add_test_ood_command(commands: Any) -> ArgumentParser:
    summary = "evaluate a checkpoint on an anomaly benchmark, or on your own masks"
    parser = add_command(commands, "test-ood", summary, run_test_ood_command)
    _add_shared_arguments(parser)
    add = parser.add_argument
    names = "RoadAnomaly21, RoadObstacle21, LostAndFound or Fishyscapes; or a directory of images"
    add("benchmark", metavar="BENCHMARK", help=names)
    add(
        "root",
        metavar="DIR",
        type=Path,
        help="where the benchmark is unpacked; or those images' masks",
    )
    add("--split", help="by default the labeled one that the benchmark ranks")
    add("--calibration", type=Path, metavar="DIR", help="from calibrate; by default one is fitted")
    add("--short-side", type=int, metavar="PX", help="overrides the config's resizing")
    add("--threshold", type=float, metavar="T", help="for components; by default the best pixel F1")
    add("--all-components", action="store_true", help="sIoU, PPV and meanF1 for every score")
    add("--submit-as", metavar="METHOD", help="infer on every image, and write submission.zip")
    tracks = ["anomaly", "obstacle"]
    add("--track", choices=tracks, help="sets component sizes; by default the benchmark's")
    add = parser.add_argument_group("your own masks, with each value as N or R,G,B").add_argument
    for role, text in (("anomaly", "by default inferred"), ("void", "ignored; by default 255")):
        add(f"--{role}-values", nargs="+", type=_parse_value, default=[], metavar="V", help=text)
    return parser


def _parse_value(text: str) -> int | tuple[int, ...]:
    components = text.split(",")
    if len(components) not in (1, 3) or not all(map(str.isdecimal, components)):
        raise ArgumentTypeError(f"{text!r} is neither an integer nor R,G,B")
    return int(text) if len(components) == 1 else tuple(map(int, components))


def _build_custom_dataset(args: Namespace) -> dict[str, Any] | None:
    """Return the dataset config of the user's own images and masks, or None for a benchmark."""
    from ..fileio.anomaly_layouts import BENCHMARKS

    if args.benchmark in BENCHMARKS:
        if args.anomaly_values or args.void_values:
            raise UserError(
                f"{args.benchmark} defines its labels. Remove --anomaly-values and --void-values."
            )
        return None
    if not Path(args.benchmark).is_dir():
        names = ", ".join(BENCHMARKS)
        raise UserError(f"{args.benchmark} is neither a directory of images nor one of: {names}.")
    if args.split or args.submit_as:
        raise UserError(f"--split and --submit-as need a benchmark, not {args.benchmark}.")
    return {
        "type": "CustomAnomalyDataset",
        "images": args.benchmark,
        "anomaly_values": args.anomaly_values,
        "void_values": args.void_values,
    }


def _add_shared_arguments(parser: ArgumentParser) -> None:
    add_config_arguments(parser)
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT")
    add("--out", required=True, type=Path, metavar="DIR", help="the output directory")
    scores = (
        "novelty, vacuity, max_softmax, entropy, max_logit, energy, standardised_max_logit, "
        "distance, negatives, mc_dropout. The first is primary. By default, all but mc_dropout"
    )
    add("--scores", nargs="+", default=[], metavar="NAME", help=scores)
    add("--tta", action="store_true", help="use test-time augmentation")
    add_inference_arguments(parser)


def run_calibrate_command(args: Namespace) -> None:
    from ..apis.ood import main
    from ..engine.distributed import join_process_group

    config = load_config_from_args(args)
    settings = main.OODSettings(
        config, args.checkpoint, args.scores, args.tta, args.amp, args.batch_size
    )
    with join_process_group(config):
        main.calibrate_model(settings, args.out, args.fpr, args.frames)


def run_test_ood_command(args: Namespace) -> None:
    from ..apis.ood import main
    from ..engine.distributed import join_process_group

    config = load_config_from_args(args)
    settings = main.OODSettings(
        config, args.checkpoint, args.scores, args.tta, args.amp, args.batch_size
    )
    names = "calibration", "split", "short_side", "threshold", "all_components", "submit_as"
    options = {name: getattr(args, name) for name in (*names, "track")}
    benchmark = _build_custom_dataset(args) or args.benchmark
    with join_process_group(config):
        main.evaluate_benchmark(settings, benchmark, args.root, args.out, **options)
