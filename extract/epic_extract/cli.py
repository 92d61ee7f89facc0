"""The `epic-extract` command line interface."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from epic_common.runtime.cli import CONTEXT_SETTINGS, pass_config

if TYPE_CHECKING:
    from epic_common.config import Config
    from epic_extract.progress import Summary

_split_option = click.option(
    "--split", "splits", multiple=True, help="Extract only this split's videos. May be repeated."
)


@click.group(context_settings=CONTEXT_SETTINGS)
def main() -> None:
    """Stage 1: extract the clips and features that training reads."""


@main.command()
@_split_option
@pass_config(
    **dict.fromkeys(
        ("detector", "weights", "features", "size", "batch_size", "precision"), "detections"
    ),
    device="hardware",
    workers="hardware",
)
def detections(config: "Config", splits: tuple[str, ...]) -> None:
    """Cache object features, and write the clip store in the same pass."""
    from epic_extract.job import extract_detections

    _run_extraction(extract_detections, config, splits)


@main.command()
@_split_option
@pass_config(workers="hardware")
def clips(config: "Config", splits: tuple[str, ...]) -> None:
    """Write only the clip store."""
    from epic_extract.job import extract_clips

    _run_extraction(extract_clips, config, splits)


@main.command()
@_split_option
@pass_config(method="flow", workers="hardware")
def flow(config: "Config", splits: tuple[str, ...]) -> None:
    """Compute optical flow (--method dis), or import EPIC's (--method official)."""
    from epic_extract.job import extract_flow

    _run_extraction(extract_flow, config, splits)


@main.command()
@_split_option
@pass_config(
    **dict.fromkeys(("backbone", "frames", "crop", "precision"), "train"),
    device="hardware",
    workers="hardware",
)
def embeddings(config: "Config", splits: tuple[str, ...]) -> None:
    """Cache each frozen encoder's features, so that training skips the encoder."""
    from epic_extract.job import extract_embeddings

    _run_extraction(extract_embeddings, config, splits)


@main.command()
@click.argument(
    "output_directory", metavar="DIRECTORY", type=click.Path(file_okay=False, path_type=Path)
)
@click.option("--overwrite", is_flag=True, help="Allow a non-empty output directory.")
@pass_config(device="hardware", workers="hardware")
def export(config: "Config", output_directory: Path, overwrite: bool) -> None:
    """Write dense features and labels in the format of ActionFormer and OpenTAD."""
    from epic_extract.dense_export import export_features

    click.echo(export_features(config, output_directory, overwrite))


@main.command()
@click.argument("segment_id", metavar="SEGMENT")
@click.option(
    "--out", "output_path", type=click.Path(path_type=Path), help="Default: WORK/shown/SEGMENT.png."
)
@click.option("--run", "run_name", help="Use the detections of this [runs.NAME].")
@click.option("--overwrite", is_flag=True, help="Replace the --out file.")
@pass_config()
def show(
    config: "Config",
    segment_id: str,
    output_path: Path | None,
    run_name: str | None,
    overwrite: bool,
) -> None:
    """Draw the cached boxes on frames of the segment whose id is SEGMENT."""
    from epic_extract.show import show_segment

    click.echo(show_segment(config, segment_id, output_path, run_name, overwrite))


@main.command()
@click.option("--overwrite", is_flag=True, help="Replace a stale fine-tuned detector.")
@pass_config(
    **dict.fromkeys(
        ("detector", "weights", "boxes", "epochs", "batch_size", "precision"), "finetune"
    ),
    device="hardware",
    workers="hardware",
)
def finetune(config: "Config", overwrite: bool) -> None:
    """Fine-tune the runs' mmdetection detectors on object boxes."""
    from epic_extract.finetune.job import finetune_detector

    for variant in config.list_finetuned_variants() or [""]:
        click.echo(finetune_detector(config, overwrite, variant))


def _run_extraction(
    extract: Callable[..., "Summary"], config: "Config", splits: tuple[str, ...]
) -> None:
    """Call `extract` on this process's shard, print its summary, and raise if a video failed."""
    from epic_common.runtime.cluster import get_current_shard

    summary = extract(config, splits, get_current_shard())
    click.echo(summary)
    summary.raise_if_failed()
