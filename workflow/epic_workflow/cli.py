"""The command-line interface of `epic`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from epic_common.errors import format_count
from epic_common.runtime.cli import (
    CONTEXT_SETTINGS,
    handle_user_errors,
    parse_setting,
    pass_config,
    pass_overrides,
)
from epic_ensemble.cli import runs_option, scores_option

if TYPE_CHECKING:
    from epic_common.config import Config
    from epic_workflow.choices import PriorChoice

_PATH = click.Path(path_type=Path)
_prior_option = click.option(
    "--prior",
    type=click.Choice(["frequency", "conditional", "fitted", "none"]),
    help="The prior that re-weights actions.  [default: ensemble.prior]",
)


@click.group(context_settings=CONTEXT_SETTINGS)
@click.version_option(package_name="epic-actions")
def main() -> None:
    """Recognise actions in first-person video.

    Each stage also has a separate command: epic-extract, epic-train and epic-ensemble.
    """


@main.command()
@click.option("--config", type=_PATH, default="epic.toml", show_default=True)
@click.option(
    "--preset",
    type=click.Choice(["paper", "own-data", "fast", "laptop", "vjepa2"]),
    default="paper",
    show_default=True,
    help="own-data is the most accurate on custom data, and fast the quickest. The others use the "
    "paper's method: at full size (paper), with a small CNN (laptop), "
    "or with a frozen V-JEPA 2 (vjepa2).",
)
@click.option(
    "--recipe",
    type=click.Choice(["study", "submission", "anticipation"]),
    help="Add the runs of the paper's study, its challenge entry, or an anticipation entry.",
)
@click.option(
    "--data",
    type=_PATH,
    help="The directory of the videos and annotations.  [default: the config's directory]",
)
@click.option("--dataset", type=click.Choice(["ek55", "ek100"]), help="The EPIC-KITCHENS release.")
@click.option(
    "--labels", type=_PATH, multiple=True, help="A label file or directory. May be repeated."
)
@click.option(
    "--set", "settings", multiple=True, metavar="data.KEY=VALUE", help="Add a setting to [data]."
)
@click.option("--overwrite", is_flag=True, help="Replace the file if it exists.")
def init(config: Path, settings: tuple[str, ...], **options: Any) -> None:
    """Write a commented config file for the data in a directory."""
    from epic_common.config_file import nest_overrides
    from epic_workflow.init_config import write_config

    sections = nest_overrides(dict(map(parse_setting, settings)))
    if sections.keys() - {"data"}:
        raise click.BadParameter("`epic init` accepts only settings of [data].", param_hint="--set")
    with handle_user_errors():
        click.echo("\n".join(write_config(config, settings=sections.get("data", {}), **options)))
    config_option = "" if config == Path("epic.toml") else f" --config {config}"
    click.echo(
        f"Wrote {config}. Review its [data] section, "
        f"then run `epic check{config_option}` and `epic run{config_option}`."
    )


@main.command()
@click.option("--deep", is_flag=True, help="Decode every frame of every video.")
@click.option("--download", is_flag=True, help="Download and load the weights, for use offline.")
@pass_config(workers="hardware")
def check(config: "Config", deep: bool, download: bool) -> None:
    """Validate the data, weights and hardware, and list each error with its fix."""
    from epic_workflow.check.job import check

    findings = check(config, deep, download)
    click.echo(findings)
    findings.raise_if_any()


@main.command()
@click.option("--dry-run", is_flag=True, help="Only list the steps and their disk usage.")
@click.option("--overwrite", is_flag=True, help="Replace models whose settings or data changed.")
@click.option(
    "--timelines", is_flag=True, help="Evaluate timelines on val, even without a timeline model."
)
@pass_config(device="hardware", workers="hardware")
def run(config: "Config", dry_run: bool, overwrite: bool, timelines: bool) -> None:
    """Extract, train and evaluate, skipping the steps that are up to date."""
    from epic_workflow.pipeline import run_pipeline
    from epic_workflow.steps import describe_steps

    click.echo(describe_steps(config) if dry_run else run_pipeline(config, overwrite, timelines))


@main.command()
@click.option(
    "--by",
    type=click.Choice(["participant", "video"]),
    help="How to group segments into folds.  [default: participant, if there are several]",
)
@click.option("--folds", type=int, help="Number of folds.  [default: one per group, up to 10]")
@click.option("--seeds", type=int, default=1, show_default=True, help="Number of seeds per fold.")
@_prior_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
@pass_config(device="hardware", workers="hardware")
def crossval(config: "Config", as_json: bool, **options: Any) -> None:
    """Evaluate the config's runs on all labelled videos by grouped cross-validation."""
    from epic_workflow.crossval import cross_validate

    result = cross_validate(config, **options)
    click.echo(json.dumps(result.as_dict(), indent=2) if as_json else result)


@main.command()
@click.argument("videos", type=_PATH, nargs=-1, required=True)
@click.option(
    "--at",
    "times",
    multiple=True,
    metavar="START-STOP",
    help="A segment or a single time. May be repeated.  [default: the video's timeline]",
)
@click.option(
    "--bundle",
    help="A directory from `epic export`, or its Hugging Face repository. It replaces the config, "
    "--run and --prior.",
)
@runs_option
@_prior_option
@click.option(
    "--top", type=click.IntRange(1, 1000), default=5, show_default=True, help="Actions per segment."
)
@click.option("--everywhere", is_flag=True, help="Predict a timeline without gaps.")
@click.option("--window", type=float, help="Window length in seconds.  [default: one clip]")
@click.option("--stride", type=float, help="Window stride in seconds.  [default: half a window]")
@click.option(
    "--clock",
    type=click.Choice(["player", "first-frame"]),
    help="The origin of times: a video player's 0:00, or the first frame.",
)
@click.option("--features", type=_PATH, help="The video's .npy file, for a run on clip_features.")
@click.option(
    "--allow-code",
    multiple=True,
    metavar="MODULE:CLASS",
    help="Allow a bundle's models to import this custom class. May be repeated.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV instead of a table.")
@click.option(
    "--review", type=click.IntRange(1), metavar="N", help="Print the N least confident segments."
)
@click.option(
    "--out", type=_PATH, metavar="DIR", help="Write each timeline as CSV, ELAN, JSON and WebVTT."
)
@click.option(
    "--render", type=_PATH, metavar="FILE.mp4", help="Write the video with its actions overlaid."
)
@click.option("--boxes/--no-boxes", default=True, help="Draw the object boxes in --render.")
@click.option("--font", type=_PATH, help="A font file for --render.  [default: data.font]")
@click.option(
    "--cache", type=_PATH, metavar="DIR", help="Where to cache features.  [default: data.work]"
)
@click.option("--no-cache", is_flag=True, help="Neither read nor write cached features.")
@click.option("--overwrite", is_flag=True, help="Replace the --render file, or stale --out files.")
@pass_overrides(device="hardware", workers="hardware")
def predict(
    config: Path,
    overrides: dict[str, Any],
    videos: tuple[Path, ...],
    bundle: str | None,
    runs: dict[str, float],
    prior: "PriorChoice",
    as_json: bool,
    as_csv: bool,
    review: int | None,
    out: Path | None,
    boxes: bool,
    allow_code: tuple[str, ...],
    cache: Path | None,
    no_cache: bool,
    **options: Any,
) -> None:
    """Predict the actions in video files or directories, with the finished runs or a bundle."""
    from epic_common.config_file import load_config, parse_hardware_config
    from epic_common.runtime.cluster import SINGLE_SHARD, get_current_shard
    from epic_workflow.predict import Predictor, bundle_folder
    from epic_workflow.predict.collection import VideoPredictions

    if as_json + as_csv + bool(review) > 1:
        raise click.UsageError("--json, --csv and --review are mutually exclusive.")
    options["times"] = list(options["times"]) or None
    single_video_options = {
        name: options.pop(name) for name in ("times", "render", "font", "features")
    }
    is_single_video = len(videos) == 1 and not videos[0].is_dir()
    if any(single_video_options.values()) and (out or not is_single_video):
        raise click.UsageError(
            "--at, --render, --font and --features require a single video and no --out."
        )
    if cache and no_cache:
        raise click.UsageError("--cache and --no-cache are mutually exclusive.")
    source = bundle_folder(bundle) if bundle else load_config(config, overrides)
    hardware = parse_hardware_config(overrides) if bundle else None
    predictor = Predictor(source, prior, runs, hardware, allow_code, cache or not no_cache)
    if is_single_video and not out:
        result = VideoPredictions(
            [predictor.predict(videos[0], boxes=boxes, **single_video_options, **options)]
        )
    else:
        # An array job that lists files may already give each of its tasks different ones.
        is_sharded = out and all(path.is_dir() for path in videos)
        shard = get_current_shard() if is_sharded else SINGLE_SHARD
        result = predictor.predict_all(videos, out=out, shard=shard, **options)
    if is_single_video:
        result.raise_if_failed()
    is_single_video &= not result.skipped
    output = result.predictions[0] if is_single_video else result
    if as_json:
        prediction_dicts = [prediction.as_dict() for prediction in result.predictions]
        click.echo(
            json.dumps(prediction_dicts[0] if is_single_video else prediction_dicts, indent=2)
        )
    elif as_csv:
        click.echo(output.as_csv(), nl=False)
    elif review:
        click.echo(f"The least certain segments{f' in {out}' if out else ''}:", err=True)
        click.echo(result.format_review_table(review))
    else:
        click.echo(
            f"{out}: {format_count(len(result.predictions), 'timeline')}." if out else output
        )
    result.raise_if_failed()


@main.command()
@click.argument("directory", type=_PATH)
@runs_option
@_prior_option
@click.option("--overwrite", is_flag=True, help="Replace an existing bundle.")
@pass_config()
def export(
    config: "Config", directory: Path, runs: dict[str, float], prior: "PriorChoice", overwrite: bool
) -> None:
    """Write a self-contained bundle directory for `epic predict --bundle`."""
    from epic_workflow.predict.bundle import export_bundle
    from epic_workflow.predict.spec import create_bundle_spec

    spec = create_bundle_spec(config, prior, runs)
    export_bundle(spec, directory, overwrite)
    names = ", ".join(dict.fromkeys(member.name for member in spec.parts))
    click.echo(f"{directory}: {names}; {spec.prior or 'no'} prior.")


@main.command()
@click.option("--out", type=_PATH, help="The output file.  [default: WORK/report.html]")
@click.option("--split", default="val", show_default=True, help="The split to report on.")
@runs_option
@scores_option
@_prior_option
@click.option("--crossval", is_flag=True, help="Report the last cross-validation, not a split.")
@click.option("--overwrite", is_flag=True, help="Replace the --out file.")
@pass_config()
def report(config: "Config", **options: Any) -> None:
    """Write an HTML page with metrics, training charts and misclassified segments."""
    from epic_workflow.report.job import write_report

    click.echo(write_report(config, **options))


@main.command()
@click.option("--dir", "--work", "directory", type=_PATH, default="epic-demo", show_default=True)
@click.option("--ablation", is_flag=True, help="Compare the four fusions over three seeds.")
def demo(directory: Path, ablation: bool) -> None:
    """Generate a small labelled video set, and run every stage on it."""
    from epic_workflow.demo.job import run_ablation, run_demo

    with handle_user_errors():
        click.echo(run_ablation(directory) if ablation else run_demo(directory))
