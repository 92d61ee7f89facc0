"""`make gpu-check`: run the CUDA tests and the GPU benchmarks offline, and print one table."""

import json
import os
import signal
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import click
from defusedxml import ElementTree
from tabulate import tabulate

from benchmarks.harness import has_gpu
from benchmarks.tables import SUMMARY_HEADINGS
from epic_common.runtime.cluster import get_cpu_count

JOBS = ("x101", "resnet50", "timeline")
_TEST_TIMEOUT_SECONDS = 170
_TOTAL_TIMEOUT_SECONDS = 470


def _run_module(arguments, log_path, timeout, **extra_environment):
    """Run `python -m` with `arguments`, and return whether it succeeded in `timeout` seconds."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", **extra_environment}
    with log_path.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, "-m", *map(str, arguments)],
            stdout=file,
            stderr=file,
            env=environment,
            start_new_session=True,
        )
        try:
            with suppress(subprocess.TimeoutExpired):
                process.wait(timeout)
        finally:
            with suppress(ProcessLookupError):  # Orphaned workers would hold GPU memory.
                os.killpg(process.pid, signal.SIGKILL)
    return process.wait() == 0


def _build_test_rows(report_path):
    """Return a table row for each test file in the JUnit report at `report_path`.

    A skipped test counts as failed, because it has verified nothing.
    """
    if not report_path.exists():
        return [["CUDA tests", "", "", "", "", "did not finish", "missed"]]
    cases_by_file = defaultdict(list)
    for case in ElementTree.parse(report_path).iter("testcase"):
        cases_by_file[case.get("classname").rpartition(".")[2]].append(case)
    rows = []
    for module_name, cases in sorted(cases_by_file.items()):
        failed_names = [case.get("name") for case in cases if len(case)]
        summary = f"{len(cases) - len(failed_names)} of {len(cases)} passed"
        rows.append(
            [
                module_name,
                "",
                "",
                "",
                "",
                ", failed: ".join([summary, *failed_names]),
                "missed" if failed_names else "met",
            ]
        )
    return rows


@click.command()
@click.option("--out", type=click.Path(path_type=Path), default=".bench/gpu", show_default=True)
def main(out):
    if not has_gpu():
        raise click.ClickException("No CUDA device is available to PyTorch.")
    start_time = time.monotonic()
    report_path = out / "tests.xml"
    results_path = out / "bench.json"
    out.mkdir(parents=True, exist_ok=True)
    for stale_path in (report_path, results_path):
        stale_path.unlink(missing_ok=True)
    # The other test files import packages that may not be installed on a GPU host.
    test_paths = sorted(
        path for path in Path("tests").rglob("test_*.py") if b"mark.cuda" in path.read_bytes()
    )
    test_arguments = [
        "pytest",
        *test_paths,
        "-m",
        "cuda",
        "-n",
        min(get_cpu_count(), 12),
        f"--junit-xml={report_path}",
    ]
    has_succeeded = _run_module(
        test_arguments, out / "tests.log", _TEST_TIMEOUT_SECONDS, OMP_NUM_THREADS="1"
    )
    bench_arguments = ["benchmarks", "--seeded", "--repeats=1", f"--out={results_path}"]
    remaining_seconds = _TOTAL_TIMEOUT_SECONDS - (time.monotonic() - start_time)
    has_succeeded &= _run_module(
        [*bench_arguments, *(f"--only={job}" for job in JOBS)], out / "bench.log", remaining_seconds
    )
    results = (
        json.loads(results_path.read_bytes())
        if results_path.exists()
        else {"hardware": "", "jobs": []}
    )
    rows = [*_build_test_rows(report_path), *(job["summary"] for job in results["jobs"])]
    if missing_count := len(JOBS) - len(results["jobs"]):
        rows.append(
            [f"{missing_count} of the benchmarks", "", "", "", "", "did not finish", "missed"]
        )
    text = f"{results['hardware']}\n\n{tabulate(rows, SUMMARY_HEADINGS, 'github')}"
    (out / "table.md").write_text(text + "\n", encoding="utf-8")
    click.echo(text)
    if not has_succeeded:
        raise click.ClickException(
            f"A test or a benchmark failed or timed out. See the logs in {out}."
        )


if __name__ == "__main__":
    main()
