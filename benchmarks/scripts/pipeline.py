"""The paper's pipeline for one video: one decode, JPEG frames, mmdetection and pytorchvideo.

The segments and their views come from this project's code, so both variants have equal workloads.
"""

import cv2
import numpy as np
import torch
from torchvision.transforms import v2

from benchmarks.harness import configure_peer_device, has_gpu
from benchmarks.scripts import clips, networks
from benchmarks.scripts.decoding import iter_frames_at, to_downscaled_rgb
from benchmarks.scripts.detectors import detect_videos, load_mmdet_detector
from epic_common.config import TASKS
from epic_common.sampling import ClipSampler, sample_frame_times
from epic_manifests.dataset import load_dataset

_FPS = 30


def run_pipeline(config, duration):
    """Write the top five actions of each `val` segment, and return each frame's detections."""
    directory = config.directory
    run = config.get_default_run("noun")
    dataset = load_dataset(config.data)
    detector = load_mmdet_detector(run.detections.detector, run.detections.weights, is_tuned=True)
    (frame_detections,) = detect_videos(
        detector, [_extract_frames(directory, duration, run.detections.fps)]
    )
    pooled_features = np.stack(
        [features.max(axis=0, initial=0) for _, features in frame_detections]
    ).astype("f4")
    sampler = ClipSampler.from_run(run)
    rng = np.random.default_rng(0)

    def read_sample(sample):
        segment, position, scale, crop_class, task = sample
        view = sampler.sample_view(segment, position, duration)
        indices = (sample_frame_times(view.span, clips.CLIP_FRAME_COUNT) * _FPS).astype(int)
        clip = clips.crop_clip(
            clips.read_clip(directory, "JPEG", indices), scale, crop_class=crop_class
        )
        return segment.get_label(task), clip, pooled_features[view.window].max(axis=0)

    train_segments = dataset.get_split("train")
    val_segments = dataset.get_split("val")
    verb_scores, noun_scores = (
        _train_and_score_model(run, dataset, task, read_sample, rng) for task in TASKS
    )
    prior = np.zeros((verb_scores.shape[1], noun_scores.shape[1]))
    np.add.at(
        prior, tuple(np.array([(segment.verb, segment.noun) for segment in train_segments]).T), 1
    )
    action_scores = (verb_scores[:, :, None] * noun_scores[:, None] * prior).reshape(
        len(val_segments), -1
    )
    np.save(directory / "actions.npy", np.argsort(-action_scores)[:, :5])
    return frame_detections


def _extract_frames(directory, duration, detector_fps):
    """Write every frame of the video as a JPEG, and yield frames at `detector_fps`."""
    (directory / "jpegs").mkdir()
    times = np.arange(round(duration * _FPS)) / _FPS
    for index, frame in enumerate(iter_frames_at(directory / "videos/v.mp4", times)):
        cv2.imwrite(f"{directory}/jpegs/{index}.jpg", to_downscaled_rgb(frame)[..., ::-1])
        if index % round(_FPS / detector_fps) == 0:
            yield frame


def _train_and_score_model(run, dataset, task, read_sample, rng):
    """Train a model for `task`, and return its probabilities on `val`: (segments, classes).

    Each epoch ends with a validation on one view of each segment.
    """
    device, autocast = configure_peer_device(is_tuned=True)
    backbone = networks.create_resnet50()
    val_segments = dataset.get_split("val")
    backbone.load_state_dict(torch.load(run.weights))
    model = networks.Classifier(backbone, 2048, 2048, len(dataset.classes[task]))
    optimizer = networks.create_optimizer(model.to(device, memory_format=torch.channels_last_3d))

    def iter_batches(samples):
        for labels, clip, object_features in clips.MappedDataset(
            read_sample, samples
        ).create_loader(8 if has_gpu() else 1):
            yield (
                labels.to(device),
                clips.to_network_input(clip, device),
                object_features.to(device),
            )

    @torch.no_grad()
    def score_views(list_positions):
        model.eval()
        views = [
            (segment, position, run.crop_scale[1], v2.CenterCrop, task)
            for segment in val_segments
            for position in list_positions(segment)
        ]
        with autocast():
            scores = torch.cat(
                [model(*inputs).softmax(dim=1) for _, *inputs in iter_batches(views)]
            )
        scores_by_segment = (
            scores.float().cpu().split([len(list_positions(segment)) for segment in val_segments])
        )
        return np.stack([view_scores.mean(dim=0) for view_scores in scores_by_segment])

    for _ in range(run.epochs):
        model.train().backbone.eval()  # Batch norm statistics are frozen, as in this project.
        samples = [
            (segment, rng.random(), rng.uniform(*run.crop_scale), v2.RandomCrop, task)
            for segment in dataset.get_split("train")
        ]
        for batch in iter_batches(samples):
            networks.run_training_step(model, optimizer, autocast, *batch)
        score_views(lambda _: [0.5])
    return score_views(ClipSampler.from_run(run).list_positions)
