"""The `epic crossval` command: cross-validation with folds grouped by participant or video."""

from epic_workflow.crossval.job import cross_validate
from epic_workflow.crossval.result import CrossValidation

__all__ = ["CrossValidation", "cross_validate"]
