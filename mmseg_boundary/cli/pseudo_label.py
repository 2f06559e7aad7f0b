"""`pseudo-label`: fitting the teacher on the labeled images, and labeling the others."""

from __future__ import annotations

import dataclasses
from argparse import SUPPRESS, ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from ..utils.errors import UserError
from ..utils.formatting import format_truncated_list
from .arguments import add_command, add_config_arguments, load_config_from_args


def add_pseudo_label_command(commands: Any) -> ArgumentParser:
    summary = "fit a teacher on the training set, and label further images"
    parser = add_command(commands, "pseudo-label", summary, run_pseudo_label_command)
    add_config_arguments(parser)
    add = parser.add_argument
    add(
        "images",
        type=Path,
        nargs="?",
        metavar="IMAGES",
        help="a directory or a video; by default that of the config's PseudoLabeledDataset",
    )
    add("--out", type=Path, dest="directory", metavar="DIR", help="run it again to resume")
    refine_help = "redraw the training set's coarse labels, in place of labeling IMAGES"
    add("--refine", action="store_const", const=True, help=refine_help)
    add("--tolerance", type=float, metavar="PX", help="with --refine: the error of a polygon")
    add("--min-confidence", type=float, metavar="P", help="make less probable pixels void")
    add("--frame-step", type=int, metavar="N", help="label every Nth frame of a video")
    add("--checkpoint", metavar="FILE", help="a fitted teacher, in place of fitting one")
    add("--launcher", choices=["none", "pytorch", "slurm", "mpi"], default="none")
    add("--local_rank", "--local-rank", type=int, help=SUPPRESS)
    return parser


def run_pseudo_label_command(args: Namespace) -> None:
    from mmengine.dist import is_main_process

    from ..apis.pseudo_label import main
    from ..apis.pseudo_label.teacher_config import find_wrappers
    from ..engine.distributed import join_process_group

    config = load_config_from_args(args)
    names = [field.name for field in dataclasses.fields(main.PseudoLabelOptions)]
    given = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    wrappers = find_wrappers(config)
    if (args.images or args.refine) and args.directory:
        options = main.PseudoLabelOptions(**given)
    elif len(wrappers) == 1 and not args.images:
        options = dataclasses.replace(main.PseudoLabelOptions.from_wrapper(wrappers[0]), **given)
    else:
        raise UserError(
            "Give IMAGES or --refine, and --out DIR. They may be omitted only for a config with "
            "exactly one PseudoLabeledDataset."
        )
    with join_process_group(config, args.launcher):
        index = main.generate_pseudo_labels(config, options)
        if is_main_process():
            print(main.format_summary(options.directory, index))
    skipped = main.read_skipped_images(options.directory)
    errors = [image.detail for image in skipped if image.reason == main.UNREADABLE]
    if errors:
        listed = format_truncated_list(errors, 20, separator="\n  ")
        raise UserError(f"The rest is saved, but {len(errors)} failed:\n  {listed}")
