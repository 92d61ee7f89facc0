"""What a user would write instead: transformers' V-JEPA 2 at its own size, and a linear probe."""

import numpy as np
import torch
import transformers

from benchmarks.harness import configure_peer_device
from benchmarks.probe import fit_probe
from benchmarks.scripts.decoding import iter_frames_at, to_downscaled_rgb
from epic_common.config import TASKS
from epic_common.sampling import sample_frame_times
from epic_common.video.sources import VideoSources
from epic_manifests.dataset import load_pooled_dataset
from epic_manifests.folds import choose_grouping, make_folds

_MODEL_NAME = "facebook/vjepa2-vitl-fpc16-256-ssv2"


def cross_validate_probe(config):
    """Return whether each segment's out-of-fold verb and noun are both correct, by segment id."""
    dataset = load_pooled_dataset(config.data)
    segments = dataset.get_segments(dataset.splits)
    features = _encode_segments(VideoSources.from_config(config.data), segments)
    outcomes = {}
    for fold in make_folds(dataset.classes, segments, choose_grouping(segments), None, {}):
        train = fold.dataset.get_split("train")
        val = fold.dataset.get_split("val")
        is_correct = np.ones(len(val), bool)
        for task in TASKS:
            predictions = fit_probe(features, train, task).predict(
                [features[segment.key] for segment in val]
            )
            is_correct &= predictions == [segment.get_label(task) for segment in val]
        outcomes |= zip((segment.id for segment in val), is_correct.tolist(), strict=True)
    return outcomes


@torch.inference_mode()
def _encode_segments(sources, segments):
    """Return the pooler's output for 16 frames of 256 px from each segment, by segment key."""
    device, _ = configure_peer_device(is_tuned=False)
    processor = transformers.AutoVideoProcessor.from_pretrained(_MODEL_NAME)
    model = transformers.AutoModelForVideoClassification.from_pretrained(_MODEL_NAME).to(device)
    features = {}
    for segment in segments:
        times = sample_frame_times((segment.start, segment.stop), model.config.frames_per_clip)
        frames = iter_frames_at(sources.find_path(segment.video_id), times)
        inputs = processor(np.stack(list(map(to_downscaled_rgb, frames))), return_tensors="pt")
        tokens = model.vjepa2(**inputs.to(device), skip_predictor=True).last_hidden_state
        features[segment.key] = model.pooler(tokens)[0].cpu().numpy()
    return features
