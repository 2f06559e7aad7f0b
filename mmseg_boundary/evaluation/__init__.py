"""Metrics, for MMSeg's `METRICS` registry."""

from .. import compat  # noqa: F401

# isort: split
from .boundary_metric import BoundaryMetric
from .ood_metric import CalibrationMetric, OODMetric

__all__ = ["BoundaryMetric", "CalibrationMetric", "OODMetric"]
