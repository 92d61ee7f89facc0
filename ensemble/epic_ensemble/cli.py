"""The `epic-ensemble` command."""

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING

import click

from epic_common.runtime.cli import CONTEXT_SETTINGS, pass_config

if TYPE_CHECKING:
    from epic_common.config import Config, Prior

_PATH_TYPE = click.Path(path_type=Path)


def _parse_run_weights(
    _context: object, _option: object, values: tuple[str, ...]
) -> dict[str, float]:
    """Parse `values` of the form NAME[=WEIGHT] into weights by run name. The default is 1."""
    run_weights = {}
    for value in values:
        run_name, _, weight_text = value.partition("=")
        try:
            run_weights[run_name] = float(weight_text or 1)
        except ValueError:
            run_weights[run_name] = math.nan
        if not 0 < run_weights[run_name] < math.inf:
            raise click.BadParameter(f"the weight in {value!r} must be a finite number > 0.")
    return run_weights


runs_option = click.option(
    "--run",
    "runs",
    multiple=True,
    metavar="NAME[=WEIGHT]",
    callback=_parse_run_weights,
    help="Use this finished run as a member. May be repeated.",
)
scores_option = click.option(
    "--scores",
    type=_PATH_TYPE,
    multiple=True,
    help="Use this score file (.npz, .pt or .pkl) as a member. May be repeated.",
)


@click.command(context_settings=CONTEXT_SETTINGS)
@click.option("--reweight", is_flag=True, help="Weight actions by their training frequency.")
@click.option(
    "--prior",
    type=click.Choice(["frequency", "conditional", "fitted"]),
    help="Re-weight actions with this prior.",
)
@scores_option
@runs_option
@click.option("--split", help="The split to evaluate.  [default: val]")
@click.option(
    "--submission", type=_PATH_TYPE, help="Write the challenge's zip for all test splits."
)
@click.option("--detection", is_flag=True, help="Write --submission for action detection.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
@pass_config()
def main(
    config: "Config",
    reweight: bool,
    prior: "Prior | None",
    scores: tuple[Path, ...],
    runs: dict[str, float],
    split: str | None,
    submission: Path | None,
    detection: bool,
    as_json: bool,
) -> None:
    """Stage 3: fuse verb and noun scores into actions, and evaluate or submit them."""
    from epic_ensemble.job import create_submission, evaluate, submit_detections

    if detection and (submission is None or scores or split):
        raise click.UsageError(
            "--detection requires --submission, and cannot be used with --scores or --split."
        )
    if reweight and not prior:
        prior = config.ensemble.reweighting or "frequency"
    if submission is None:
        result = evaluate(config, split or "val", prior, scores, runs)
        summary = result.as_dict()
        text = str(result)
    elif split is not None:
        raise click.UsageError("--submission covers all test splits. Remove --split.")
    elif detection:
        action_count = submit_detections(config, submission, runs)
        summary = {"submission": str(submission), "actions": action_count}
        text = f"{submission}: {action_count:,} actions."
    else:
        segment_count, prior = create_submission(config, submission, prior, scores, runs)
        summary = {"submission": str(submission), "segments": segment_count, "prior": prior}
        text = f"{submission}: {segment_count:,} segments, {prior or 'no'} prior."
    click.echo(json.dumps(summary, indent=2) if as_json else text)
