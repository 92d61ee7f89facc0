"""`make paper-table`: the paper's Table 1 on any labelled videos, compared with a linear probe."""

import logging
from contextlib import closing
from pathlib import Path

import click
import numpy as np
import torch
from tabulate import tabulate

from benchmarks.accuracy import format_interval
from benchmarks.probe import write_probe_scores
from epic_common.config_file import load_config
from epic_common.errors import EpicError
from epic_common.runtime.allocator import keep_freed_memory
from epic_common.stores.runs import get_run_directory
from epic_common.video.sources import VideoSources
from epic_extract.job import extract_detections
from epic_manifests.dataset import load_dataset
from epic_train.data.loader import BatchLoader
from epic_train.data.samples import Sample
from epic_train.engine.device_context import open_device_context, use_device_context
from epic_train.engine.estimator import create_network
from epic_train.job import train
from epic_train.plan import TrainingPlan

FUSIONS = ("none", "concat", "gfa-b")
_BATCH_SIZE = 4


@torch.no_grad()
def compute_frozen_features(config, dataset):
    """Return the pretrained backbone's features, averaged over views, by segment key."""
    run = config.get_default_run("noun").override({"fusion": "none"})
    plan = TrainingPlan.from_config(config, dataset, VideoSources.from_config(config.data), run)
    model, record = create_network(plan)
    reader = plan.open_reader("train", "val")
    context = open_device_context(config.hardware, run)
    backbone = model.move_to_device(context.device).eval().backbone
    samples = [
        Sample(index, position, run.crop_scale[1])
        for index, segment in enumerate(reader.segments)
        for position in reader.sampler.list_positions(segment)
    ]
    batches = [
        samples[start : start + _BATCH_SIZE] for start in range(0, len(samples), _BATCH_SIZE)
    ]
    feature_sums = torch.zeros(len(reader.segments), backbone.width, device=context.device)
    loader = BatchLoader(reader, record, context, reads_boxes=False)
    with use_device_context(context), closing(loader.iter_batches(batches)) as model_batches:
        for batch in model_batches:
            feature_sums.index_add_(0, batch.segments, backbone(batch.clips).mean(dim=(2, 3, 4)))
    view_counts = np.bincount([sample.segment_index for sample in samples])
    rows = feature_sums.cpu().numpy() / view_counts[:, None]
    return {segment.key: row for segment, row in zip(reader.segments, rows, strict=True)}


def read_noun_hits(path, segments):
    """Return whether the top noun in the score file `path` is correct, for each of `segments`."""
    with np.load(path) as scores:
        nouns = scores["noun_output"].argmax(axis=1)
        predictions = dict(zip(scores["narration_id"].tolist(), nouns, strict=True))
    return np.array([predictions[segment.id] == segment.get_label("noun") for segment in segments])


def measure_fusions(config_path):
    """Train each fusion that is not trained yet, and return the table of noun top-1 on `val`."""
    config = load_config(config_path)
    dataset = load_dataset(config.data)
    segments = dataset.get_split("val")
    extract_detections(config).raise_if_failed()
    training_nouns = [segment.get_label("noun") for segment in dataset.get_split("train")]
    majority_noun = np.bincount(training_nouns).argmax()
    features = compute_frozen_features(config, dataset)
    probe_path = write_probe_scores(config.data.work / "probe.npz", features, dataset)
    hits = {
        "most frequent noun": np.array(
            [segment.get_label("noun") == majority_noun for segment in segments]
        ),
        "probe": read_noun_hits(probe_path, segments),
    }
    for fusion in FUSIONS:
        name = "noun" if fusion == config.train.fusion else f"noun-{fusion}"
        train(load_config(config_path, {"train.fusion": fusion}), "noun", name)
        hits[fusion] = read_noun_hits(
            get_run_directory(config.data.work, name).get_scores_path("val"), segments
        )
    rows = [
        [
            name,
            format_interval(model_hits, segments),
            *(
                format_interval(model_hits.astype(int) - hits[baseline], segments, "+")
                for baseline in ("probe", "none")
            ),
        ]
        for name, model_hits in hits.items()
    ]
    headings = [f"{len(segments)} segments, %", "noun top-1", "over the probe", "over none"]
    return tabulate(rows, headings, "github", disable_numparse=True)


@click.command()
@click.argument("config", type=click.Path(exists=True, dir_okay=False, path_type=Path))
def main(config):
    """Compare the fusions on CONFIG, which must have a 3D CNN in [train] and a `val` split."""
    keep_freed_memory()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("epic").setLevel(logging.INFO)
    try:
        click.echo(measure_fusions(config))
    except EpicError as error:
        raise click.ClickException(str(error)) from error


if __name__ == "__main__":
    main()
