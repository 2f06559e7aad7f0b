"""A labeled dataset, extended with the teacher's labels of further images."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmengine.dataset import BaseDataset
from mmseg.registry import DATASETS

from ..fileio.pairing import Sample
from ..fileio.pseudo_label_index import read_index
from ..utils.errors import UserError
from .context import Results, get_context

_PER_SAMPLE_KEYS = ("img_path", "seg_map_path", "frame_id")


@DATASETS.register_module()
class PseudoLabeledDataset:
    """The samples of `dataset`, followed by the pseudo-labeled ones, all through its pipeline.

    `mmseg-boundary train` and `study` bring `directory` up to date before they build this.

    Args:
        dataset: the config of a labeled dataset that is not itself a wrapper.
        directory: the output directory of `pseudo-label`.
        images: a directory or a video. A relative path starts at the `data_root` of `dataset`.
        refine: in place of adding `images`, replace the labels of `dataset` with refined ones.
        tolerance, min_confidence, frame_step, checkpoint: as the options of `pseudo-label`.
        frozen: use `directory` as it is, without bringing it up to date.
        lazy_init: accepted for MMEngine's sake. The wrapped dataset is always loaded.
    """

    def __init__(
        self,
        dataset: Mapping[str, Any],
        directory: str,
        images: str | None = None,
        refine: bool = False,
        tolerance: float | None = None,
        min_confidence: float = 0.0,
        frame_step: int = 1,
        checkpoint: str | None = None,
        frozen: bool = False,
        lazy_init: bool = False,
    ) -> None:
        index = read_index(Path(directory).expanduser())
        if index is None:
            raise UserError(
                f"{directory} has no pseudo-labels yet. `mmseg-boundary train` on this "
                "config creates them, and so does `mmseg-boundary pseudo-label CONFIG`."
            )
        self.dataset = DATASETS.build(dict(dataset))
        if not isinstance(self.dataset, BaseDataset) or hasattr(self.dataset, "datasets"):
            raise UserError(
                f"PseudoLabeledDataset wraps a {dataset['type']}. Put it directly around one of "
                "the datasets in that wrapper."
            )
        classes = get_context(self.dataset).table.names
        if list(classes) != list(index.classes):
            raise UserError(
                f"The pseudo-labels in {directory} have the classes {list(index.classes)}; "
                f"expected {list(classes)}. Use another `directory`."
            )
        samples = list(map(self.dataset.get_data_info, range(len(self.dataset))))
        combine = _replace_labels if refine else _append_samples
        self.dataset.data_list = combine(samples, index.samples)
        self.dataset.serialize_data = False

    @property
    def metainfo(self) -> dict[str, Any]:
        return self.dataset.metainfo

    def full_init(self) -> None:
        """The constructor has loaded everything."""

    def get_data_info(self, index: int) -> Results:
        return self.dataset.get_data_info(index)

    def __getitem__(self, index: int) -> Results:
        return self.dataset[index]

    def __len__(self) -> int:
        return len(self.dataset)


def _append_samples(samples: list[Results], pseudo_labeled: Sequence[Sample]) -> list[Results]:
    shared = {key: value for key, value in samples[0].items() if key not in _PER_SAMPLE_KEYS}
    has_id = "frame_id" in samples[0]
    for name, image, mask in pseudo_labeled:
        paths = {"img_path": str(image), "seg_map_path": str(mask)}
        samples.append(shared | paths | ({"frame_id": f"unlabeled/{name}"} if has_id else {}))
    return samples


def _replace_labels(samples: list[Results], refined: Sequence[Sample]) -> list[Results]:
    masks = {sample.image.absolute(): sample.label for sample in refined}
    for sample in samples:
        mask = masks.get(Path(sample["img_path"]).absolute())
        if mask is None:
            raise UserError(
                f"{sample['img_path']} has no refined label. Run `mmseg-boundary pseudo-label "
                "CONFIG`, with a `directory` that serves only this dataset."
            )
        sample["seg_map_path"] = str(mask)
    return samples
