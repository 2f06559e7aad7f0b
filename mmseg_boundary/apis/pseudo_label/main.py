"""The stages of `pseudo-label`, in order, and its use before training."""

from __future__ import annotations

import csv
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

from mmengine import Config
from mmengine.dist import all_gather_object, barrier, broadcast_object_list, is_main_process

from ...analysis.duplicates import compute_thumbnail
from ...datasets.preparation import get_dataset_table
from ...engine.config import build_dataset, get_test_pipeline
from ...fileio.class_table import ClassTable
from ...fileio.output_guard import OutputGuard, guard_directory
from ...fileio.pseudo_label_index import INDEX_NAME, PseudoLabelIndex, read_index, write_index
from ...fileio.result_cache import hash_files_cached
from ...utils.errors import UserError
from ...utils.hashing import get_file_stamp, hash_value
from ...utils.process_group import create_long_running_group
from ...visualization.table import write_csv
from ..inference.predictor import Predictor
from .fit import CONFIG_NAME, evaluate_teacher, fit_teacher, hash_settings, read_metrics
from .refinement import ERRORS_NAME, RefinementWriter
from .sources import (
    SourceImage,
    SplitImage,
    build_duplicate_finder,
    find_sources,
    iterate_shard,
    list_split_images,
    name_training_samples,
)
from .teacher_config import build_teacher_config, find_wrappers
from .writer import (
    RANKING_NAME,
    SKIPPED_NAME,
    LabeledImage,
    PseudoLabelWriter,
    validate_void_encoding,
)

UNREADABLE = "unreadable"

_METRICS = ("mIoU", "thin_mIoU", "BIoU@3")


@dataclass(frozen=True)
class PseudoLabelOptions:
    """The arguments of the command, and of `PseudoLabeledDataset`."""

    directory: Path
    images: Path | None = None
    refine: bool = False
    tolerance: float | None = None
    min_confidence: float = 0.0
    frame_step: int = 1
    checkpoint: str | None = None

    def __post_init__(self) -> None:
        if self.refine == bool(self.images):
            raise UserError(
                f"images is {self.images} and refine is {self.refine}. Give either images to "
                "label, or refine, which redraws the labels of the training set."
            )
        if self.tolerance is not None and not (self.refine and 1 <= self.tolerance < math.inf):
            raise UserError(f"tolerance is {self.tolerance}; expected 1 px or more, with refine.")
        if not 0 <= self.min_confidence < 1:
            raise UserError(f"min_confidence is {self.min_confidence}; expected 0 to below 1.")
        if self.frame_step < 1:
            raise UserError(f"frame_step is {self.frame_step}; expected 1 or more.")

    @classmethod
    def from_wrapper(cls, wrapper: dict[str, Any]) -> PseudoLabelOptions:
        """Read the options from the config node of a `PseudoLabeledDataset`."""
        if missing := [key for key in ("dataset", "directory") if not wrapper.get(key)]:
            raise UserError(f"PseudoLabeledDataset has no `{missing[0]}`. Set it in the config.")
        values = {field.name: wrapper[field.name] for field in fields(cls) if field.name in wrapper}
        root = Path(wrapper["dataset"].get("data_root") or "").expanduser()
        if wrapper.get("images"):
            values["images"] = root / Path(wrapper["images"]).expanduser()
        values["directory"] = Path(wrapper["directory"]).expanduser()
        return cls(**values)

    def get_mask_settings(self) -> dict[str, Any]:
        """Return the options that determine the content of a mask."""
        tolerance = float(self.tolerance or 0)
        return {
            "min_confidence": self.min_confidence,
            "refine": self.refine,
            "tolerance": tolerance,
        }


class SkippedImage(NamedTuple):
    """A row of `skipped.csv`. `reason` is `unreadable`, or `in` and the name of a split."""

    name: str
    reason: str
    detail: str


def generate_pseudo_labels(config: Config, options: PseudoLabelOptions) -> PseudoLabelIndex:
    """Bring `options.directory` up to date, and return its index. Every rank must call it.

    Args:
        config: provides the labeled training set, and the splits whose images are skipped.
    """
    teacher_config = build_teacher_config(config)
    training_set = build_dataset(teacher_config, "train")
    table = get_dataset_table(training_set)
    split_images = list_split_images(teacher_config)
    if options.images:
        if options.min_confidence:
            validate_void_encoding(table)
        sources = find_sources(options.images, options.directory, split_images)
    else:
        training_samples = name_training_samples(training_set, options.directory)
        sources = {name: sample.image for name, sample in training_samples.items()}
    input_digest = _hash_inputs(teacher_config, options, sources, split_images, table)
    current_index = [_read_current_index(options.directory, input_digest)]
    broadcast_object_list(current_index)
    if current_index[0]:
        return current_index[0]

    file_names = [CONFIG_NAME, INDEX_NAME, RANKING_NAME, SKIPPED_NAME, ERRORS_NAME]
    with guard_directory(
        options.directory, "pseudo-label", file_names, resume=True, is_primary=is_main_process()
    ) as guard:
        _validate_mask_settings(guard, options.get_mask_settings())
        checkpoint = fit_teacher(teacher_config, guard, options.checkpoint)
        teacher_digest = _hash_teacher(teacher_config, checkpoint)
        settings = {"teacher": teacher_digest, **options.get_mask_settings()}
        _validate_mask_settings(guard, settings)
        evaluate_teacher(teacher_config, guard, checkpoint, teacher_digest)
        predictor = Predictor(teacher_config, checkpoint)
        barrier()
        if is_main_process():
            guard.remove_paths([options.directory / INDEX_NAME])
            guard.record_inputs(settings)
        arguments = guard, predictor, table, options.min_confidence
        writer: PseudoLabelWriter
        if options.refine:
            writer = RefinementWriter(training_samples, options.tolerance, *arguments)
            excluded = []
        else:
            writer = PseudoLabelWriter(*arguments)
            excluded = split_images
        labeled, skipped = _label_sources(writer, sources, excluded, options.frame_step)
        index = PseudoLabelIndex(table.names, input_digest, [image.sample for image in labeled])
        if is_main_process():
            writer.remove_other_images([sample.id for sample in index.samples])
            write_csv(options.directory / SKIPPED_NAME, [SkippedImage._fields, *skipped])
            if labeled:
                writer.write_tables(labeled)
                write_index(options.directory, index)
    barrier()
    if not labeled:
        raise UserError(
            f"No image in {options.images} could be labeled: each is unreadable or belongs to a "
            f"split of the config. See {options.directory / SKIPPED_NAME}."
        )
    return index


def prepare_pseudo_labels(config: Config, freeze: bool = False) -> None:
    """Bring the directory of each `PseudoLabeledDataset` up to date. Every rank must call it.

    Args:
        config: the config of the run that follows.
        freeze: set `frozen=True` in `config`. A copy of it without the held-out splits, such as a
            study's, would otherwise label their images too.
    """
    for wrapper in find_wrappers(config):
        if wrapper.get("frozen"):
            continue
        if freeze:
            wrapper["frozen"] = True
        options = PseudoLabelOptions.from_wrapper(wrapper)
        index = generate_pseudo_labels(config, options)
        if is_main_process():
            print(format_summary(options.directory, index), flush=True)


def read_skipped_images(directory: Path) -> list[SkippedImage]:
    """Return the rows of the `skipped.csv` in `directory`."""
    with (directory / SKIPPED_NAME).open(encoding="utf-8", newline="") as file:
        return [SkippedImage(**row) for row in csv.DictReader(file)]


def format_summary(directory: Path, index: PseudoLabelIndex) -> str:
    """Describe a finished run in a few lines."""
    lines = [f"Pseudo-labels of {len(index.samples):,} images are in {directory / 'masks'}"]
    reasons = Counter(image.reason for image in read_skipped_images(directory))
    if reasons:
        counts = ", ".join(f"{count:,} {reason}" for reason, count in reasons.items())
        lines.append(f"Skipped: {counts}. See {directory / SKIPPED_NAME}")
    metrics = read_metrics(directory)
    if metrics:
        values = [f"{key} {metrics[key]:.2f}" for key in _METRICS if metrics.get(key) is not None]
        lines.append(f"The teacher on the validation split: {', '.join(values)}")
    if (directory / ERRORS_NAME).exists():
        lines.append(f"{directory / ERRORS_NAME} lists likely label errors.")
    lines.append(f"{directory / RANKING_NAME} ranks the images by how much a label would help.")
    return "\n".join(lines)


def _label_sources(
    writer: PseudoLabelWriter,
    sources: Mapping[str, Path],
    split_images: list[SplitImage],
    frame_step: int,
) -> tuple[list[LabeledImage], list[SkippedImage]]:
    """Label this rank's shard of `sources`, and return the results of all ranks, sorted by name."""
    finder = build_duplicate_finder(split_images)
    labeled: list[LabeledImage] = []
    skipped: list[SkippedImage] = []

    def iterate_pending_images() -> Iterator[SourceImage]:
        for source in iterate_shard(sources, writer.predictor.loader, frame_step):
            if isinstance(source.content, UserError):
                skipped.append(SkippedImage(source.name, UNREADABLE, str(source.content)))
                continue
            match_index = finder.find_match(compute_thumbnail(source.content))
            if match_index is not None:
                match = split_images[match_index]
                skipped.append(SkippedImage(source.name, f"in {match.split}", str(match.path)))
                continue
            earlier_result = writer.find_result(source)
            if earlier_result:
                labeled.append(earlier_result)
            else:
                yield source

    with create_long_running_group() as group:
        for _, result in writer.predictor.map_predictions(
            iterate_pending_images(),
            writer.load_image,
            writer.write_results,
            keep_logits=isinstance(writer, RefinementWriter),
        ):
            if isinstance(result, UserError):
                raise result
            labeled.append(result)
        shards = all_gather_object((labeled, skipped), group)
    labeled = [image for shard, _ in shards for image in shard]
    skipped = [image for _, shard in shards for image in shard]
    return sorted(labeled, key=lambda image: image.sample.id), sorted(skipped)


def _validate_mask_settings(guard: OutputGuard, settings: Mapping[str, Any]) -> None:
    """Settings may change freely until the first mask is written."""
    mask_directory = guard.directory / "masks"
    if any(path.is_relative_to(mask_directory) for path in guard.list_files()):
        guard.validate_inputs(settings)


def _hash_teacher(config: Config, checkpoint: str) -> str:
    weights = hash_files_cached(Path(checkpoint)) if Path(checkpoint).is_file() else checkpoint
    return hash_value([weights, hash_settings(config), get_test_pipeline(config)])


def _hash_inputs(
    config: Config,
    options: PseudoLabelOptions,
    sources: Mapping[str, Path],
    split_images: list[SplitImage],
    table: ClassTable,
) -> str:
    """Return a digest of everything that a run depends on, from file stamps instead of contents."""
    paths = [*sources.values(), *map(Path, filter(None, [options.checkpoint]))]
    paths += [path for image in split_images for path in (image.path, image.label_path) if path]
    splits = [image.split for image in split_images]
    settings: list[Any] = [hash_settings(config), get_test_pipeline(config), repr(table)]
    settings += [options.get_mask_settings(), options.frame_step, options.checkpoint]
    return hash_value([settings, list(sources), splits, list(map(get_file_stamp, paths))])


def _read_current_index(directory: Path, input_digest: str) -> PseudoLabelIndex | None:
    """Return the index of a finished run with these inputs, if all its files still exist."""
    index = read_index(directory)
    if index is None or index.input_digest != input_digest:
        return None
    paths = [path for sample in index.samples for path in (sample.image, sample.label)]
    paths += [directory / RANKING_NAME, directory / SKIPPED_NAME]
    return index if all(path.exists() for path in paths) else None
