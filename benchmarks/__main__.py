"""`make bench`: measure each job, print the tables, and write them as Markdown and JSON."""

import functools
import json
import os
import tempfile
from dataclasses import asdict
from pathlib import Path

import click

from benchmarks import cached_training, detection, loading, own_data, paper, ranking, training
from benchmarks.harness import describe_error, has_gpu, measure_job
from benchmarks.tables import build_summary_row, format_results
from benchmarks.videos import BenchmarkInputs
from epic_common.runtime.cluster import get_cpu_count

JOB_FACTORIES = {
    "paper": paper.create_job,
    "crossval": own_data.create_crossval_job,
    "timeline": own_data.create_timeline_job,
    "segment": own_data.create_segment_job,
    "loop": own_data.create_loop_job,
    "fast": own_data.create_fast_job,
    "cached": cached_training.create_job,
    **{key: functools.partial(detection.create_job, key) for key in detection.DETECTORS},
    "loading": loading.create_job,
    **{key: functools.partial(training.create_job, key) for key in training.BACKBONE_TITLES},
    "ranking": ranking.create_job,
}
_TEST_DATA = Path(os.environ.get("EPIC_TEST_DATA", Path(__file__).parents[2] / "shared"))
_EXISTING_PATH = click.Path(exists=True, resolve_path=True, path_type=Path)


def _find_test_data(directory_name):
    """Return `directory_name` under EPIC_TEST_DATA, or None if it does not exist."""
    return _TEST_DATA / directory_name if (_TEST_DATA / directory_name).is_dir() else None


@click.command()
@click.option(
    "--data",
    type=_EXISTING_PATH,
    default=_find_test_data("kitchens_b"),
    help="Directory of labelled videos.",
)
@click.option(
    "--video",
    type=_EXISTING_PATH,
    help="Video for the jobs that need no labels. Default: from --data.",
)
@click.option(
    "--annotations",
    type=_EXISTING_PATH,
    default=_find_test_data("epic/ek100"),
    help="Directory of the EK-100 annotations.",
)
@click.option("--seeded", is_flag=True, help="Use seeded encoders, so that nothing is downloaded.")
@click.option("--only", type=click.Choice(list(JOB_FACTORIES)), multiple=True)
@click.option("--repeats", type=click.IntRange(1), default=3, show_default=True)
@click.option("--out", type=click.Path(path_type=Path), default=".bench/results", show_default=True)
def main(data, video, annotations, seeded, only, repeats, out):
    """Run the benchmarks. Without --data and EPIC_TEST_DATA, the videos are generated."""
    results = []
    failures = []
    heading = f"{_describe_hardware()}; {data.name if data else 'generated videos'}."
    with tempfile.TemporaryDirectory() as temporary_directory:
        inputs = BenchmarkInputs(Path(temporary_directory), data, video, annotations, seeded)
        for job_name in only or [
            job_name for job_name in JOB_FACTORIES if annotations or job_name != "cached"
        ]:
            click.echo(f"{job_name} ...", err=True)
            try:
                job = JOB_FACTORIES[job_name](Path(temporary_directory) / job_name, inputs)
            except Exception as error:
                failures.append(f"{job_name} could not be set up: {describe_error(error)}")
                continue
            results.append((job, measure_job(job, repeats)))
            _write_results(out, heading, results)
    click.echo(format_results(heading, results))
    failures += [job.title for job, timings in results if not timings["ours"].is_equal]
    if failures:
        raise click.ClickException(
            "\n  ".join(["These jobs failed, or their output differs from the peer's:", *failures])
        )


def _write_results(path, heading, results):
    """Write the (job, timings) pairs of `results` to `path` with the suffixes .md and .json."""
    jobs = [
        {"summary": build_summary_row(job, timings)}
        | {"sides": {name: asdict(timing) for name, timing in timings.items()}}
        for job, timings in results
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".md").write_text(format_results(heading, results) + "\n", encoding="utf-8")
    path.with_suffix(".json").write_text(json.dumps({"hardware": heading, "jobs": jobs}, indent=2))


def _describe_hardware():
    import torch

    cpu_capabilities = torch.cpu.get_capabilities()
    device_name = torch.cuda.get_device_name() if has_gpu() else cpu_capabilities["cpu_name"]
    instruction_set = torch.backends.cpu.get_cpu_capability() + ", bf16" * bool(
        cpu_capabilities.get("avx512_bf16")
    )
    return f"{device_name}, {get_cpu_count()} cores ({instruction_set}), torch {torch.__version__}"


if __name__ == "__main__":
    main()
