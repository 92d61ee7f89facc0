"""Predicting the actions in any video, with trained runs or an exported bundle."""

from epic_workflow.predict.bundle import bundle_folder
from epic_workflow.predict.predictor import Predictor

__all__ = ["Predictor", "bundle_folder"]
