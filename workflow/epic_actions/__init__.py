"""The public Python API of epic-actions. docs/api.md describes each name."""

from epic_common.config import Config, HardwareConfig
from epic_common.config_file import load_config
from epic_common.errors import EpicError
from epic_common.runtime.allocator import keep_freed_memory
from epic_common.video import read_frames
from epic_ensemble.job import evaluate, submit, submit_detections
from epic_ensemble.result import Evaluation
from epic_extract.finetune.job import finetune_detector
from epic_extract.job import extract_clips, extract_detections, extract_embeddings, extract_flow
from epic_train.data.dataset import SegmentFeatures
from epic_train.job import TrainedRun, train
from epic_train.models.features import ClipFeatures, Objects
from epic_workflow.check.job import Findings, check
from epic_workflow.crossval import CrossValidation, cross_validate
from epic_workflow.pipeline import PipelineResult, run_stages
from epic_workflow.predict import Predictor, bundle_folder
from epic_workflow.predict.collection import VideoPredictions
from epic_workflow.predict.prediction import ActionScore, Gap, PredictedSegment, Prediction
from epic_workflow.report.job import write_report

__all__ = [
    "ActionScore",
    "ClipFeatures",
    "Config",
    "CrossValidation",
    "EpicError",
    "Evaluation",
    "Findings",
    "Gap",
    "HardwareConfig",
    "Objects",
    "PipelineResult",
    "PredictedSegment",
    "Prediction",
    "Predictor",
    "SegmentFeatures",
    "TrainedRun",
    "VideoPredictions",
    "bundle_folder",
    "check",
    "cross_validate",
    "evaluate",
    "extract_clips",
    "extract_detections",
    "extract_embeddings",
    "extract_flow",
    "finetune_detector",
    "keep_freed_memory",
    "load_config",
    "read_frames",
    "run_stages",
    "submit",
    "submit_detections",
    "train",
    "write_report",
]
