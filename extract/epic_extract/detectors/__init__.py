"""Object detector back ends."""

import torch

from epic_common.config import DetectionsConfig, Features
from epic_extract.detectors.base import Detections, Detector
from epic_extract.zoo import is_mmdetection

__all__ = ["Detections", "Detector", "load_detector"]


def load_detector(
    config: DetectionsConfig,
    feature_kinds: tuple[Features, ...],
    device: torch.device,
    revision: str = "",
) -> Detector:
    """Load the detector that `config` names, configured to output `feature_kinds`.

    `revision` pins a Hugging Face detector to the commit that produced the existing caches.
    """
    if is_mmdetection(config.detector):
        from epic_extract.detectors.two_stage import TwoStageDetector

        return TwoStageDetector(config, feature_kinds, device)
    from epic_extract.detectors.hugging_face import HuggingFaceDetector

    return HuggingFaceDetector(config, feature_kinds, device, revision)
