"""Training of GFA-A on cached features, which are all pooled and loaded into memory first."""

import h5py
import numpy as np
import torch

from benchmarks.scripts import networks
from epic_common.config import CLIP
from epic_common.sampling import ClipSampler
from epic_common.segments import estimate_duration
from epic_common.stores.requirements import resolve_requirements
from epic_manifests.dataset import load_dataset

_LEARNING_RATE = 0.015


def train_on_caches(config, device, autocast):
    """Train a noun classifier, and return its top-1 accuracy on `val_tensors`, in percent."""
    dataset = load_dataset(config.data)
    requirements = resolve_requirements(config, config.get_default_run("noun"))
    train_tensors, val_tensors = (
        _read_split(config, dataset, requirements, split, device) for split in ("train", "val")
    )
    run = requirements.run
    (labels, view_counts, clip_features, object_features) = train_tensors
    widths = clip_features.shape[1], object_features.shape[1]
    model = networks.Classifier(torch.nn.Identity(), *widths, len(dataset.classes["noun"]))
    optimizer = networks.create_optimizer(model.to(device), _LEARNING_RATE)
    steps_per_epoch = -(-len(labels) // run.batch_size)
    lr_scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer,
        _LEARNING_RATE,
        run.epochs * steps_per_epoch,
        pct_start=run.warmup,
        cycle_momentum=False,
    )
    for _ in range(run.epochs):
        view_indices = (
            view_counts.cumsum(0)
            - 1
            - (torch.rand(len(view_counts), device=device) * view_counts).long()
        )
        model.train()
        for batch in torch.randperm(len(labels), device=device).split(run.batch_size):
            inputs = (
                features[view_indices[batch]].float()
                for features in (clip_features, object_features)
            )
            networks.run_training_step(model, optimizer, autocast, labels[batch], *inputs)
            lr_scheduler.step()
        _compute_top1(model, autocast, *val_tensors, middle_only=True)
    return _compute_top1(model, autocast, *val_tensors)


@torch.no_grad()
def _compute_top1(
    model, autocast, labels, view_counts, clip_features, object_features, middle_only=False
):
    """Return top-1 accuracy in percent, from all views of each segment or only the middle one."""
    model.eval()
    if middle_only:
        middle_indices = view_counts.cumsum(0) - 1 - view_counts // 2
        view_counts = torch.ones_like(view_counts)
        clip_features = clip_features[middle_indices]
        object_features = object_features[middle_indices]
    with autocast():
        batches = zip(clip_features.split(1024), object_features.split(1024), strict=True)
        scores = torch.cat([model(v.float(), o.float()).float().softmax(1) for v, o in batches])
    predictions = torch.segment_reduce(scores, "sum", lengths=view_counts).argmax(dim=1)
    return 100 * (predictions == labels).float().mean().item()


def _read_split(config, dataset, requirements, split, device):
    """Return each segment's noun and view count, and each view's clip and object features."""
    sampler = ClipSampler.from_run(requirements.run)
    work_directory = config.data.work
    segments_by_video = dataset.group_by_video()
    labels = []
    view_counts = []
    clip_features = []
    object_features = []
    for video_id, segments in dataset.group_by_video([split]).items():
        duration = estimate_duration(segments_by_video[video_id]) + 1
        with h5py.File(requirements.embeddings[CLIP].get_path(work_directory, video_id)) as file:
            spans = map(tuple, file["span"][:].tolist())
            rows = dict(zip(spans, torch.from_numpy(file["features"][:]), strict=True))
        with h5py.File(requirements.detections.get_path(work_directory, video_id)) as file:
            ticks = np.rint(file["time"][:] * sampler.fps)
            frame_features = torch.from_numpy(file["features"][:]).amax(dim=1)
        for segment in segments:
            views = sampler.list_scored_views(segment, duration)
            labels.append(segment.noun)
            view_counts.append(len(views))
            for view in views:
                start = np.searchsorted(ticks, view.window.start)
                clip_features.append(rows[view.span])
                object_features.append(frame_features[start : start + len(view.window)].amax(dim=0))
    tensors = (
        torch.tensor(labels),
        torch.tensor(view_counts),
        torch.stack(clip_features),
        torch.stack(object_features),
    )
    return [tensor.to(device) for tensor in tensors]
