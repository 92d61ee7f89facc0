"""Benchmark of training on 64 × 224 × 224 clips, including data loading."""

import functools

import numpy as np

from benchmarks.harness import Job, configure_peer_device, has_gpu
from benchmarks.loading import write_frame_stores
from benchmarks.videos import load_project_config

BACKBONE_TITLES = {"resnet50": "ResNet-50", "i3d": "I3D"}
_MAX_EPOCHS = 10_000
_GPU_TARGET_SECONDS = 3600 / (30 * 23_191)
"""Time per clip at which a default run, 30 epochs of EK-55, takes one hour."""


def create_job(backbone, directory, inputs):
    """Write the frame stores in `directory`, and return the job that trains `backbone` on them."""
    # On a GPU, the steps must far outnumber the batches prefetched while other variants run.
    batch_size, step_count = (8, 100) if has_gpu() else (1, 1)
    frame_count = write_frame_stores(directory, inputs.video, segment_count=max(batch_size, 2))
    set_up_peer = functools.partial(
        _set_up_peer, directory, frame_count, backbone, batch_size, step_count
    )
    variants = {
        "ours": functools.partial(_set_up_product, directory, backbone, batch_size, step_count),
        "shipped": functools.partial(set_up_peer, False),
        "tuned": functools.partial(set_up_peer, True),
    }
    if has_gpu():
        variants["with torch.compile"] = functools.partial(variants["ours"], is_compiled=True)
    target_seconds = _GPU_TARGET_SECONDS if has_gpu() else None
    return Job(
        f"training, {BACKBONE_TITLES[backbone]}",
        "clip",
        variants,
        _compare_kernel_shapes,
        target_seconds=target_seconds,
    )


def _compare_kernel_shapes(kernel_shapes, reference):
    """Return a description, and whether `kernel_shapes` equal those in `reference`.

    The weights are random, so outputs cannot be compared here. The tests compare them.
    """
    return (
        f"the same {len(kernel_shapes)} convolutions"
        if kernel_shapes == reference
        else "different layers",
        kernel_shapes == reference,
    )


def _list_kernel_shapes(model):
    return sorted(tuple(weight.shape) for weight in model.parameters() if weight.ndim == 5)


def _set_up_product(directory, backbone, batch_size, step_count, is_compiled=False):
    from epic_common.stores.runs import get_run_directory
    from epic_common.video.sources import VideoSources
    from epic_manifests.dataset import load_dataset
    from epic_train.data.loader import BatchLoader
    from epic_train.engine.device_context import open_device_context, use_device_context
    from epic_train.engine.estimator import create_network
    from epic_train.engine.loop import Trainer
    from epic_train.models.activations import count_activations
    from epic_train.plan import TrainingPlan

    settings = {
        "backbone": backbone,
        "weights": "random",
        "fusion": "none",
        "batch_size": batch_size,
    }
    config = load_project_config(
        directory, train=settings | {"epochs": _MAX_EPOCHS}, hardware__compile=is_compiled
    )
    run = config.get_default_run("verb")
    plan = TrainingPlan.from_config(
        config, load_dataset(config.data), VideoSources(directory / "videos"), run
    )
    model, record = create_network(plan)
    context = open_device_context(config.hardware, run)
    context = context.fit_micro_batch(run, count_activations(run, model.backbone, None))
    loader = BatchLoader(plan.training, record, context, reads_boxes=False)
    trainer = Trainer(model, record, loader, context, get_run_directory(directory, "run"))
    batches = trainer.iter_batches(0)
    step_indices = iter(range(_MAX_EPOCHS))

    def run_workload():
        with use_device_context(context):
            losses = [trainer.run_step(next(step_indices), batches) for _ in range(step_count)]
        losses[-1].item()  # Synchronises with the GPU.
        return batch_size * step_count, _list_kernel_shapes(model)

    return run_workload


def _set_up_peer(directory, frame_count, backbone, batch_size, step_count, is_tuned):
    import torch

    from benchmarks.scripts import networks
    from benchmarks.scripts.clips import MappedDataset, read_random_clip, to_network_input
    from epic_train.models.backbones.inception import InceptionI3d

    device, autocast = configure_peer_device(is_tuned)
    network, feature_dim = (
        (InceptionI3d(), 1024) if backbone == "i3d" else (networks.create_resnet50(), 2048)
    )
    memory_format = torch.channels_last_3d if is_tuned else torch.contiguous_format
    model = networks.Classifier(network, feature_dim, 0, 2).to(device, memory_format=memory_format)
    optimizer = networks.create_optimizer(model)
    labels = torch.arange(batch_size, device=device) % 2

    def read_sample(seed):
        return read_random_clip(
            directory, frame_count, "JPEG", is_tuned, np.random.default_rng(seed)
        )

    batches = iter(
        MappedDataset(read_sample, range(batch_size * _MAX_EPOCHS)).create_loader(batch_size)
    )

    def run_workload():
        for _ in range(step_count):
            loss = networks.run_training_step(
                model, optimizer, autocast, labels, to_network_input(next(batches), device)
            )
        loss.item()  # Synchronises with the GPU.
        return batch_size * step_count, _list_kernel_shapes(model)

    return run_workload
