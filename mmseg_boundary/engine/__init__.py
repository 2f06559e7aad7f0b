"""Hooks, optimizers and config utilities. Importing the package registers every component."""

from .. import compat  # noqa: F401

# isort: split
from .. import datasets, evaluation, models  # noqa: F401
from .hooks.checkpoint_guard_hook import CheckpointGuardHook
from .hooks.condition_record_hook import ConditionRecordHook
from .hooks.difficulty_hook import DifficultyClusteringHook
from .hooks.exact_resume_hook import ExactResumeHook
from .hooks.loss_log_hook import LossLogHook
from .hooks.online_teacher_hook import OnlineTeacherHook
from .hooks.paint_hook import PaintHook
from .hooks.prepare_data_hook import PixelFormatHook, PrepareDataHook
from .hooks.schedule_hook import ScheduleHook
from .hooks.tracker_hook import TrackerHook
from .optimizers.bfloat16 import BFloat16OptimWrapper

__all__ = [
    "BFloat16OptimWrapper",
    "CheckpointGuardHook",
    "ConditionRecordHook",
    "DifficultyClusteringHook",
    "ExactResumeHook",
    "LossLogHook",
    "OnlineTeacherHook",
    "PaintHook",
    "PixelFormatHook",
    "PrepareDataHook",
    "ScheduleHook",
    "TrackerHook",
]
