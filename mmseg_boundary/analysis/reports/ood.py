"""The out-of-distribution (OOD) report: metrics, curves, and the best and worst images."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path

import cv2
import matplotlib as mpl
import numpy as np

from ...fileio.images import read_image
from ...functional.edges import compute_outline
from ...functional.labels import VOID
from ...functional.ood.components import TRACKS
from ...functional.ood.curves import Curve, Sketch, apply_threshold
from ...functional.ood.object_sizes import SIZE_BOUNDS
from ...visualization import (
    Chart,
    Finding,
    Gallery,
    GalleryRow,
    Headline,
    Page,
    Section,
    Table,
    TableCell,
    build_shaded_cell,
    create_axes,
    format_count,
    format_number,
)
from ...visualization.charts import add_legend
from ..ood import KEYS, OODResult, ScoredSample, flatten_results
from ..summary import write_summary

_MAX_GALLERY_ROWS = 3
_THUMBNAIL_WIDTH = 640
_CURVE_COLORMAP = mpl.colormaps["tab10"]
_OUTCOME_COLORS = {
    "true positive": (40, 200, 110),
    "false negative": (255, 214, 10),
    "false positive": (255, 45, 120),
}
_NOTES = {
    "AuPRC": "The area under the precision-recall curve, over the pixels of all images.",
    "FPR95": "The percentage of normal pixels that are flagged when 95% of anomalous ones are. "
    "Lower is better.",
    "sIoU": "The overlap of each true object with the predicted components that intersect it.",
    "PPV": "The percentage of each predicted component that is anomalous.",
    "meanF1": "F1 over objects, averaged over sIoU and PPV thresholds from 0.25 to 0.75.",
}


def write_ood_report(
    results: Mapping[str, OODResult],
    samples: Sequence[ScoredSample],
    track: str,
    output_directory: Path,
    sources: Mapping[str, str],
) -> Page:
    """Write summary.json, report.html, and the metric table as scores.md, .csv and .tex.

    Args:
        results: The result of each OOD score by name. The first is reported in detail.
        samples: The labeled images.
        track: The name of the SegmentMeIfYouCan track.
        output_directory: Receives the files.
        sources: What was evaluated, for the subtitle, such as `{"Checkpoint": "best.pth"}`.
    """
    write_summary(output_directory, flatten_results(results))
    name, first = next(iter(results.items()))
    table = _build_metric_table(results)
    table.save(output_directory / "scores")
    sizes = TRACKS[track]
    components = (
        f"Pixels of {name} above {first.threshold:.6g}. Predicted components under "
        f"{sizes.predicted} px and true ones under {sizes.true} px are ignored."
    )
    subtitle_parts = [f"{caption}: {value}" for caption, value in sources.items()]
    subtitle_parts.append(f"{format_count(len(samples), 'labeled image')}, {track} track")
    page = Page(
        "Out-of-distribution (OOD) detection",
        " · ".join(subtitle_parts),
        _build_findings(results),
        [Headline(key, format_number(first.values[key], 1)) for key in KEYS],
        [
            Section("Metrics", "", [table, *_build_curve_charts(results)]),
            *_build_size_sections(name, first),
            Section("Images", "", _build_galleries(samples, name, first)),
        ],
        _NOTES | ({"Components": components} if first.curve.is_defined else {}),
    )
    page.save(output_directory)
    return page


def _build_findings(results: Mapping[str, OODResult]) -> list[Finding]:
    (name, first), *others = results.items()
    if not first.curve.is_defined:
        detail = "The labels need both normal (0) and anomalous (1) pixels."
        return [Finding("The metrics are undefined.", detail, "bad")]
    values = first.values
    chance = 100 * first.curve.precision[-1]
    findings = [
        Finding(
            f"AuPRC is {values['AuPRC']:.1f} for “{name}”.",
            f"Chance is {chance:.1f}. Detecting 95% of the anomalous pixels flags "
            f"{values['FPR95']:.1f}% of the normal ones.",
        )
    ]
    if values["AUROC"] < 50:
        detail = "Higher must mean more anomalous. If these are confidences, negate them."
        claim = f"AUROC is {values['AUROC']:.1f}, below the 50 of chance."
        findings.append(Finding(claim, detail, "bad"))
    if others:
        best_name, best = max(others, key=lambda other: other[1].values["AuPRC"])
        claim = f"The best other score is {best_name}, with an AuPRC of {best.values['AuPRC']:.1f}."
        detail = "The difference has no confidence interval, so it does not establish a ranking."
        findings.append(Finding(claim, detail))
    if "deployed_TPR" in values:
        claim = f"The deployed threshold detects {values['deployed_TPR']:.1f}% of anomalous pixels."
        detail = f"It flags {values['deployed_FPR']:.1f}% of the normal ones."
        findings.append(Finding(claim, detail))
    return findings


def _build_metric_table(results: Mapping[str, OODResult]) -> Table:
    """Tabulate the metrics by score. An uncalibrated score has no deployed FPR and TPR."""
    keys = list(dict.fromkeys(key for result in results.values() for key in result.values))

    def build_cell(result: OODResult, key: str) -> TableCell | str:
        return build_shaded_cell(result.values.get(key, math.nan), -100 if "FPR" in key else 100, 2)

    rows = [[name, *(build_cell(result, key) for key in keys)] for name, result in results.items()]
    return Table("Metrics by OOD score, in percent", ["score", *keys], rows)


def _build_size_sections(name: str, result: OODResult) -> list[Section]:
    """Tabulate recall by object size. Omit the ranges without objects."""
    ranges = [f"{low} to {high}" for low, high in pairwise(SIZE_BOUNDS)]
    ranges = [f"under {SIZE_BOUNDS[0]}", *ranges, f"{SIZE_BOUNDS[-1]} or more"]
    rows: list[list[TableCell | str]] = []
    for size_range, counts in zip(ranges, result.detections.tolist(), strict=True):
        detected_count, object_count, flagged_area, area = counts
        if object_count:
            recalls = detected_count / object_count, flagged_area / area
            cells = [build_shaded_cell(100 * recall, 100) for recall in recalls]
            rows.append([size_range, str(object_count), *cells])
    columns = ["size (px)", "objects", "object recall", "pixel recall"]
    table = Table(f"Recall of “{name}” at the threshold, in percent", columns, rows)
    text = (
        "An object's size is the square root of its area in the labels. It is detected if at least "
        "half of its pixels are flagged. Every object counts, however small."
    )
    return [Section("Recall by object size", text, [table])] if rows else []


def _build_curve_charts(results: Mapping[str, OODResult]) -> list[Chart]:
    curves = {name: result.curve for name, result in results.items() if result.curve.is_defined}
    if not curves:
        return []
    colors = {
        name: mpl.colors.to_hex(_CURVE_COLORMAP(index % _CURVE_COLORMAP.N))
        for index, name in enumerate(curves)
    }
    charts = []
    for title, x_name, y_name in (
        ("Precision and recall", "recall", "precision"),
        ("ROC", "false_positive_rate", "recall"),
    ):
        chart = Chart(title)
        with create_axes(chart, 3.8) as axes:
            for index, (name, curve) in enumerate(curves.items()):
                path = curve.recall + curve.false_positive_rate  # rises to 2 along the curve
                points = np.unique(np.searchsorted(path, np.linspace(0, 2, 800)))
                x, y = (100 * getattr(curve, axis_name)[points] for axis_name in (x_name, y_name))
                axes.plot(x, y, color=colors[name], lw=1 if index else 2.2)
            labels = [f"{axis_name.replace('_', ' ')} (%)" for axis_name in (x_name, y_name)]
            axes.set(xlabel=labels[0], ylabel=labels[1], xlim=(-1, 101), ylim=(-1, 101))
            add_legend(axes, colors)
        charts.append(chart)
    return charts


def _build_galleries(
    samples: Sequence[ScoredSample], name: str, result: OODResult
) -> list[Gallery]:
    ranked = [
        (Curve.from_sketches(*sample.sketches[name]).compute_metrics()["AuPRC"], sample)
        for sample in samples
    ]
    ranked = sorted((pair for pair in ranked if not math.isnan(pair[0])), key=lambda pair: -pair[0])
    best = ranked[: min(_MAX_GALLERY_ROWS, math.ceil(len(ranked) / 2))]
    worst = ranked[len(best) :][::-1][:_MAX_GALLERY_ROWS]
    return [
        Gallery(
            title,
            [
                GalleryRow(sample.id, f"AuPRC {value:.1f}", _draw_sample(sample, name, result))
                for value, sample in selected
            ],
            "True objects are outlined, and void is dimmed. All heatmaps use the same scale.",
            list(_OUTCOME_COLORS.items()),
        )
        for title, selected in (("Best images", best), ("Worst images", worst))
        if selected
    ]


def _draw_sample(sample: ScoredSample, name: str, result: OODResult) -> dict[str, np.ndarray]:
    """Return the image, its score heatmap and its outcome at the threshold, by caption."""
    labels, scores = sample.read_maps(name)
    size = _THUMBNAIL_WIDTH, max(round(_THUMBNAIL_WIDTH * labels.shape[0] / labels.shape[1]), 1)
    labels = cv2.resize(labels, size, interpolation=cv2.INTER_NEAREST)
    scores = cv2.resize(scores, size, interpolation=cv2.INTER_NEAREST)
    images = {}
    gray = np.full((*labels.shape, 3), 110.0)
    if sample.image and sample.image.is_file():
        images["image"] = cv2.resize(read_image(sample.image), size, interpolation=cv2.INTER_AREA)
        gray[:] = images["image"].mean(2, keepdims=True)

    curve = result.curve
    pixels = Sketch(
        curve.values[::-1], np.diff(curve.true_positives + curve.false_positives, prepend=0)[::-1]
    )
    low = min(pixels.find_threshold(0.98), result.threshold)
    high = float(curve.values[0])
    heat = np.interp(scores, [low, result.threshold, high], [0, 0.6, 1])
    images[name] = 0.3 * gray + 0.7 * 255 * mpl.colormaps["inferno"](heat)[..., :3]

    flagged = apply_threshold(scores, result.threshold)
    true = labels == 1
    outcomes = flagged & true, ~flagged & true, flagged & (labels == 0)
    outcome_overlay = 20 + 0.6 * gray
    images["at the threshold"] = outcome_overlay
    for mask, color in zip(outcomes, _OUTCOME_COLORS.values(), strict=True):
        outcome_overlay[mask] = 0.3 * outcome_overlay[mask] + 0.7 * np.array(color)
    for overlay in (images[name], outcome_overlay):
        overlay[labels == VOID] *= 0.45
        overlay[compute_outline(true)] = 255
    return {caption: overlay.astype(np.uint8) for caption, overlay in images.items()}
