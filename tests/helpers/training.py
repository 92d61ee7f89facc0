"""Access to a run's training inputs and weights, without running the training loop."""

import torch

from epic_common.models.clip_transform import ClipTransform
from epic_common.video.sources import VideoSources
from epic_manifests.dataset import load_dataset
from epic_train.data.samples import SampleReader
from epic_train.engine.checkpoints import read_tensors
from epic_train.plan import TrainingPlan


def open_split_reader(config, split="train"):
    """Return the `FeatureReader` of `split`, and the default verb run that it belongs to."""
    run = config.get_default_run("verb")
    plan = TrainingPlan.from_config(
        config, load_dataset(config.data), VideoSources(config.data.videos), run
    )
    return plan.open_reader(split), run


def read_network_input(config, samples, mean=(0.0,), std=(1.0,)):
    """Return the clips of `samples`, normalised by `mean` and `std`: (B, channels, T, H, W)."""
    reader, run = open_split_reader(config)
    transform = ClipTransform(run.crop, mean, std, torch.device("cpu"), run.modality == "flow")
    return transform(SampleReader(reader)[samples].clips)


def read_weights(project, run_name="verb"):
    """Return the tensors of the finished run `run_name` as NumPy arrays, by name."""
    _, tensors = read_tensors(project.work / "runs" / run_name / "model.safetensors")
    return {name: tensor.numpy() for name, tensor in tensors.items()}
