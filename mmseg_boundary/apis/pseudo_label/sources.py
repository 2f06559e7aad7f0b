"""The images that `pseudo-label` is given, and the config's own images, which it must skip."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from mmengine import Config
from mmengine.dist import all_gather_object, get_dist_info

from ...analysis.duplicates import DuplicateFinder, compute_thumbnail
from ...datasets.context import get_context, iterate_subdatasets
from ...datasets.image_loader import ImageLoader
from ...engine.config import build_dataset
from ...fileio.listing import SkipReason, report_skipped
from ...fileio.naming import IMAGE_EXTENSIONS
from ...fileio.pairing import FileSource, Sample, pair_files
from ...fileio.video import VIDEO_EXTENSIONS, Video, is_video
from ...utils.errors import UserError
from ...utils.progress import map_in_threads, stream_in_threads, track_progress

_SPLITS = ("val", "test", "train")


class SplitImage(NamedTuple):
    """An image of one of the config's splits."""

    split: str
    path: Path
    label_path: Path | None
    loader: ImageLoader


class SourceImage(NamedTuple):
    """An image file or a video frame: its (H, W, 3) uint8 RGB pixels, or why it is unreadable."""

    name: str
    path: Path
    content: np.ndarray | UserError


def list_split_images(config: Config) -> list[SplitImage]:
    """Return the images of every split that the config has, the held-out splits first."""
    images: dict[Path, SplitImage] = {}
    for split in filter(lambda split: config.get(f"{split}_dataloader"), _SPLITS):
        for dataset in iterate_subdatasets(build_dataset(config, split)):
            loader = get_context(dataset).loader
            for sample in map(dataset.get_data_info, range(len(dataset))):
                path = Path(sample["img_path"])
                label_path = Path(sample["seg_map_path"]) if "seg_map_path" in sample else None
                images.setdefault(path, SplitImage(split, path, label_path, loader))
    return list(images.values())


def build_duplicate_finder(images: list[SplitImage]) -> DuplicateFinder:
    """Index `images` by content. Every rank must call it; the ranks share the decoding."""
    rank, world_size = get_dist_info()
    thumbnails = map_in_threads(
        lambda image: compute_thumbnail(image.loader.read_rgb(image.path)),
        images[rank::world_size],
        "Indexing the splits",
    )
    shards = all_gather_object(thumbnails)
    indices = range(len(images))
    return DuplicateFinder([shards[index % world_size][index // world_size] for index in indices])


def find_sources(
    location: Path, output_directory: Path, split_images: list[SplitImage]
) -> dict[str, Path]:
    """Return the images and videos at `location` by name, and report the other files."""
    if not location.exists():
        raise UserError(f"There is no {location}. Give a directory, an image or a video.")
    if location.resolve().is_relative_to(output_directory.resolve()):
        raise UserError(f"{location} is inside the output directory {output_directory}. Move it.")
    label_directories = {image.label_path.parent for image in split_images if image.label_path}
    image_directories = {image.path.parent.resolve() for image in split_images}
    excluded = [
        directory
        for directory in label_directories
        if not any(other.is_relative_to(directory.resolve()) for other in image_directories)
    ]
    extensions = {*IMAGE_EXTENSIONS, *VIDEO_EXTENSIONS, split_images[-1].path.suffix.lower()}
    source = FileSource("image", location, extensions, excluded=[output_directory, *excluded])
    pairing = pair_files(source)
    label_paths = {image.label_path.resolve() for image in split_images if image.label_path}
    files = pairing.paths["image"]
    labels = {path: SkipReason.MASK for path in files.values() if path.resolve() in label_paths}
    report_skipped(pairing.skipped | labels)
    return {name: path for name, path in files.items() if path not in labels}


def name_training_samples(dataset: Any, output_directory: Path) -> dict[str, Sample]:
    """Return the samples of `dataset` by id, with a prefix for each of several subdatasets."""
    subdatasets = list(iterate_subdatasets(dataset))
    tables = [get_context(subdataset).table for subdataset in subdatasets]
    if any((table.ids, table.colors) != (tables[0].ids, tables[0].colors) for table in tables):
        raise UserError(
            "The training sets encode their labels with different ids or colors. Refine each with "
            "a config of its own."
        )
    samples: dict[str, Sample] = {}
    for index, subdataset in enumerate(subdatasets):
        prefix = f"dataset_{index}/" if len(subdatasets) > 1 else ""
        for sample in get_context(subdataset).samples:
            if sample.label.resolve().is_relative_to(output_directory.resolve()):
                raise UserError(
                    f"The label {sample.label} is inside the output directory {output_directory}. "
                    "Choose another directory."
                )
            # MMSeg's datasets name a sample by its stem, which subdirectories may repeat.
            name = prefix + sample.id
            while samples.setdefault(name, sample) != sample:
                name += "_"
    return samples


def iterate_shard(
    sources: Mapping[str, Path], loader: ImageLoader, frame_step: int
) -> Iterator[SourceImage]:
    """Yield this rank's shard of the images, and of every `frame_step`th frame of each video."""
    rank, world_size = get_dist_info()

    def read_image(name: str) -> SourceImage:
        try:
            return SourceImage(name, sources[name], loader.read_rgb(sources[name]))
        except UserError as error:
            return SourceImage(name, sources[name], error)

    names = [name for name in sources if not is_video(sources[name])][rank::world_size]
    yield from track_progress(stream_in_threads(read_image, names), "Labeling", len(names))
    for name in filter(lambda name: is_video(sources[name]), sources):
        try:
            video = Video(sources[name])
            for index, frame in enumerate(
                track_progress(video, f"Labeling {name}", video.frame_count)
            ):
                if index % (frame_step * world_size) == rank * frame_step:
                    yield SourceImage(f"{name}/{index:06}", sources[name], frame)
        except UserError as error:
            if rank == 0:
                yield SourceImage(name, sources[name], error)
