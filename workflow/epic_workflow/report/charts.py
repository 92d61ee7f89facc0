"""The report's charts, as SVG in data URLs."""

import base64
import io
import warnings
from collections.abc import Mapping, Sequence

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from epic_workflow.report.analysis import Group

_STYLE = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.axisbelow": True,
    "axes.grid": True,
    "grid.color": "#e4e7eb",
    "svg.fonttype": "none",  # The browser draws the text, in any script.
    "svg.hashsalt": "epic",
}
_LINE_STYLES = ("-", "--", ":")


def to_data_url(subtype: str, image_bytes: bytes) -> str:
    return f"data:image/{subtype};base64,{base64.b64encode(image_bytes).decode()}"


def plot_training_curves(histories: Mapping[str, Sequence[Mapping[str, float]]]) -> str:
    """Plot each run's loss and validation accuracy by epoch, and return the data URL."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure((11, max(3, 0.24 * len(histories))), layout="constrained")
        titles = {"loss": "training loss", "val_top1": "validation top-1 (one view), %"}
        for axes, (key, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
            lines = []
            for index, history in enumerate(histories.values()):
                values = [entry.get(key, float("nan")) for entry in history]
                style = {"color": f"C{index % 10}", "linestyle": _LINE_STYLES[index // 10 % 3]}
                lines += axes.plot(range(1, len(values) + 1), values, marker=".", **style)
            axes.set(xlabel="epoch", title=title)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        legend = figure.legend(
            lines, [f" {name}" for name in histories], loc="outside right upper", frameon=False
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
        return _to_svg_url(figure)


def plot_accuracy_by_frequency(groups_by_task: Mapping[str, Sequence[Group]]) -> str:
    """Plot each class's accuracy against its training count, and return the data URL."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure((11, 3.2), layout="constrained")
        panels = figure.subplots(1, len(groups_by_task), squeeze=False)[0]
        for axes, (task, groups) in zip(panels, groups_by_task.items(), strict=True):
            max_count = max(group.segment_count for group in groups)
            axes.scatter(
                [group.training_count for group in groups],
                [group.top1 for group in groups],
                [8 + 250 * group.segment_count / max_count for group in groups],
                alpha=0.45,
                linewidths=0,
            )
            axes.set_xscale("symlog", linthresh=1, linscale=0.4)
            axes.xaxis.set_major_formatter("{x:,.0f}")
            axes.set_xlim(-0.3, 2 * max(*(group.training_count for group in groups), 5))
            axes.set(
                xlabel="training segments", ylabel="top-1, %", title=f"{task}s", ylim=(-8, 108)
            )
        return _to_svg_url(figure)


def _to_svg_url(figure: Figure) -> str:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # Matplotlib's font only measures the text.
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return to_data_url("svg+xml", buffer.getvalue())
