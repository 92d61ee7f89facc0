"""The `epic-train` command."""

from typing import TYPE_CHECKING

import click

from epic_common.runtime.cli import CONTEXT_SETTINGS, pass_config

if TYPE_CHECKING:
    from epic_common.config import Config, Head

_TRAIN_FLAGS = (
    *("backbone", "modality", "weights", "fusion", "frames", "crop", "epochs"),
    *("batch_size", "micro_batch", "learning_rate", "precision", "seed"),
)


@click.command(context_settings=CONTEXT_SETTINGS)
@click.option(
    "--task",
    type=click.Choice(["verb", "noun", "action"]),
    multiple=True,
    help="Repeat for several heads on one backbone. Optional if --name is a [runs.NAME].",
)
@click.option("--name", help="The name of the run and of its [runs.NAME]. Default: the task.")
@click.option("--overwrite", is_flag=True, help="Replace the run if its settings or data differ.")
@click.option("--score-only", is_flag=True, help="Score a finished run with its stored settings.")
@pass_config(**dict.fromkeys(_TRAIN_FLAGS, "train"), device="hardware", workers="hardware")
def main(
    config: "Config", task: "tuple[Head, ...]", name: str | None, overwrite: bool, score_only: bool
) -> None:
    """Stage 2: train a model, then score the validation and test splits."""
    from epic_common.runtime.cluster import get_torchrun_rank
    from epic_train.job import train

    if not (task or name):
        raise click.UsageError("Specify --task, or the --name of a run in the config.")
    if overwrite and score_only:
        raise click.UsageError("--overwrite and --score-only are mutually exclusive.")
    result = train(config, task, name, overwrite=overwrite, score_only=score_only)
    rank, rank_count = get_torchrun_rank()
    if rank == 0:
        click.echo(result)
    if rank_count > 1:
        from epic_train.engine.device_context import destroy_process_group

        destroy_process_group()
