"""Formatting of benchmark results as Markdown tables."""

import statistics

from tabulate import tabulate

from benchmarks.baseline import BASELINE

SUMMARY_HEADINGS = ["job", "ours", "peer tuned", "peer as shipped", BASELINE, "output", "target"]
_VARIANT_HEADINGS = ["job", "variant", "time", "range", "peak memory", "GPU utilisation", "output"]


def build_summary_row(job, timings):
    """Return the cells of `job` under `SUMMARY_HEADINGS`. Only equal output can meet a target."""
    title = f"{job.title} (per {job.unit})"
    product_timing = timings["ours"]
    if product_timing.error or timings[job.reference].error:
        return [
            title,
            "failed",
            "",
            "",
            "",
            product_timing.error or timings[job.reference].error,
            "missed",
        ]
    *best_peers, baseline = (
        _find_best_peer(timings, prefix) for prefix in ("tuned", "shipped", BASELINE)
    )
    peer_cells = [
        _format_relative_time(peer, product_timing) if peer else ""
        for peer in (*best_peers, baseline)
    ]
    targets = {}
    if job.target_speedup:
        speedup = min(peer.median for peer in filter(None, best_peers)) / product_timing.median
        targets[f"{job.target_speedup}×"] = speedup >= job.target_speedup
    if job.target_baseline_speedup and baseline:
        targets[f"{job.target_baseline_speedup}× {BASELINE}"] = (
            baseline.median / product_timing.median >= job.target_baseline_speedup
        )
    targets |= (
        {_format_time(job.target_seconds): product_timing.median < job.target_seconds}
        if job.target_seconds
        else {}
    )
    statuses = (
        f"{target} {'met' if is_met and product_timing.is_equal else 'missed'}"
        for target, is_met in targets.items()
    )
    return [
        title,
        _format_time(product_timing.median),
        *peer_cells,
        _format_agreement(product_timing),
        ", ".join(statuses),
    ]


def format_results(heading, results):
    """Return `heading`, a summary table and a table by variant, for (job, timings) pairs."""
    variant_rows = [
        [job.title, name, *_format_variant_cells(timing, timings["ours"])]
        for job, timings in results
        for name, timing in timings.items()
    ]
    summary_rows = [build_summary_row(*result) for result in results]
    tables = (
        tabulate(summary_rows, SUMMARY_HEADINGS, "github"),
        tabulate(variant_rows, _VARIANT_HEADINGS, "github"),
    )
    return "\n\n".join([heading, *tables])


def _find_best_peer(timings, name_prefix):
    """Return the fastest successful timing whose name starts with `name_prefix`, or None.

    A peer with equal output is preferred to any peer without.
    """
    candidates = [
        timing
        for name, timing in timings.items()
        if name.startswith(name_prefix) and not timing.error
    ]
    return min(candidates, key=lambda timing: (not timing.is_equal, timing.median), default=None)


def _format_variant_cells(timing, product_timing):
    if timing.error:
        return ["failed", "", "", "", timing.error[:80]]
    durations = timing.seconds
    return [
        _format_time(timing.median)
        if timing is product_timing or product_timing.error
        else _format_relative_time(timing, product_timing),
        f"{_format_time(min(durations))} to {_format_time(max(durations))}"
        if len(durations) > 1
        else "one run",
        f"{timing.peak_bytes / 1e9:.2f} GB",
        f"{statistics.mean(timing.gpu_busy):.0f}%" if timing.gpu_busy else "",
        _format_agreement(timing),
    ]


def _format_relative_time(timing, product_timing):
    return f"{_format_time(timing.median)} ({timing.median / product_timing.median:.2f}×)"


def _format_agreement(timing):
    return timing.agreement if timing.is_equal else f"NOT EQUAL: {timing.agreement}"


def _format_time(seconds):
    return f"{seconds:.2f} s" if round(seconds, 3) >= 1 else f"{1000 * seconds:.3g} ms"
