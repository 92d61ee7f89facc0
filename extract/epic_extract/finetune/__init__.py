"""Fine-tuning of mmdetection detectors on bounding-box annotations."""
