"""The report as one HTML page that needs nothing else. Its plots do not grow with the bag."""

import io
import warnings
from base64 import b64encode
from collections.abc import Callable, Iterator

import jinja2
import matplotlib
import numpy as np
from matplotlib.figure import Figure

from carla_sync.alignment.drawing import thumbnails
from carla_sync.errors import CarlaSyncError, Note
from carla_sync.files.text import printable
from carla_sync.inspection import tables
from carla_sync.inspection.clocks import ClockComparison
from carla_sync.inspection.inspector import Inspection
from carla_sync.sync import clocks

_WIDTH_IN = 10.5
_TIME_BINS = 900
_DRIFT_POINTS = 120
_MAX_LABEL = 48
_BLUE = "#2b6cb0"
_STYLE = {
    "font.size": 9,
    "svg.fonttype": "none",
    "svg.hashsalt": "carla_sync",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "text.usetex": False,
}


def render_page(inspection: Inspection, worded: Callable[[Note], str]) -> str:
    """The bag must still be open. `worded` gives the text of a note."""
    try:
        overlays = thumbnails(inspection.bag, inspection.matching, inspection.projection)
        why_none = ""
    except CarlaSyncError as problem:
        overlays, why_none = [], worded(Note("no-overlay", problem.sentence, problem.options))
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("carla_sync.inspection", "templates"),
        autoescape=True,
        finalize=lambda value: printable(value) if isinstance(value, str) else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters.update(base64=lambda data: b64encode(data).decode(), worded=worded)
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        # The browser draws the text, so matplotlib's own fonts do not matter.
        warnings.filterwarnings("ignore", "Glyph")
        plots = [(title, caption, _svg(figure)) for title, caption, figure in _plots(inspection)]
    page = environment.get_template("report.html")
    return page.render(
        report=inspection.report, text=tables, plots=plots, overlays=overlays, why_none=why_none
    )


def _plots(inspection: Inspection) -> Iterator[tuple[str, str, Figure]]:
    if inspection.report.messages:
        caption = "When messages were received. White is silence, and red marks a clock jump."
        yield "Timeline", caption, _timeline(inspection)
    if any(len(gaps) for gaps in inspection.pair_gaps_ns.values()):
        caption = f"The nearest stamp minus that of {inspection.report.reference}."
        yield "Gaps within pairs", caption, _histograms(inspection)
    if inspection.clocks:
        caption = (
            "How each sensor's stamps moved against receive time, from where they began. "
            "Lines that part are clocks that drift."
        )
        yield "Drift", caption, _drift(inspection.clocks, inspection.start_ns)


def _timeline(inspection: Inspection) -> Figure:
    timings = [timing for timing in inspection.timings if len(timing.topic)]
    figure = Figure((_WIDTH_IN, 0.7 + 0.24 * len(timings)), constrained_layout=True)
    axes = figure.subplots()
    duration_s = max(inspection.report.duration_s, 1e-3)
    bin_s = duration_s / _TIME_BINS
    for row, timing in enumerate(timings):
        times_s = np.clip((timing.topic.arrival_ns - inspection.start_ns) / 1e9, 0, duration_s)
        bins = np.unique((times_s / bin_s).astype(int))
        runs = np.split(bins, np.flatnonzero(np.diff(bins) > 1) + 1)
        bars = [(run[0] * bin_s, len(run) * bin_s) for run in runs]
        axes.broken_barh(bars, (row - 0.35, 0.7), color=_BLUE, linewidth=0.3)
        jumps_s = [(timing.arrival_ns[j.at] - inspection.start_ns) / 1e9 for j in timing.jumps[:99]]
        axes.vlines(jumps_s, row - 0.5, row + 0.5, color="#c53030", linewidth=2)
    axes.set_yticks(range(len(timings)), [_label(timing.name) for timing in timings])
    axes.set(xlim=(-4 * bin_s, duration_s + 4 * bin_s), ylim=(len(timings) - 0.4, -0.6))
    axes.set_xlabel("seconds into the bag")
    return figure


def _histograms(inspection: Inspection) -> Figure:
    gaps_ms = {name: gaps / 1e6 for name, gaps in inspection.pair_gaps_ns.items() if len(gaps)}
    rows = -(-len(gaps_ms) // 3)
    figure = Figure((_WIDTH_IN, 1.9 * rows), constrained_layout=True)
    for number, (name, gaps) in enumerate(gaps_ms.items(), 1):
        axes = figure.add_subplot(rows, 3, number)
        # Drop-outs give a long tail, which is gathered into the outermost bars.
        reach_ms = max(1.2 * float(np.percentile(abs(gaps), 95)), 1.0)
        edges = np.linspace(-reach_ms, reach_ms, 42).tolist()
        axes.hist(np.clip(gaps, -reach_ms, reach_ms), edges, color=_BLUE)
        axes.set_title(_label(name), fontsize=9)
        axes.set(xlabel="ms", ylabel="frames")
    return figure


def _drift(comparison: ClockComparison, start_ns: int) -> Figure:
    height_in = max(3.0, 0.2 * len(comparison.sensors) + 0.5)
    figure = Figure((_WIDTH_IN, height_in), constrained_layout=True)
    axes = figure.subplots()
    lines = []
    for sensor in comparison.sensors:
        times_ns, leads_ns = clocks.leads_ns(sensor.longest)
        if slip := comparison.slips[sensor.name]:
            times_ns, leads_ns = slip[0] - clocks.offset_ns(sensor.longest), slip[1]
        count = min(_DRIFT_POINTS, max(len(times_ns) // 5, 1))
        x, y = (
            np.array([np.median(part) for part in np.array_split(values, count)])
            for values in ((times_ns - start_ns) / 1e9, (leads_ns - leads_ns[0]) / 1e6)
        )
        lines += axes.plot(x, y - y[0], marker=".", markersize=3, linewidth=1)
    low, high = axes.get_ylim()
    axes.set(xlabel="seconds into the bag", ylabel="ms", ylim=(min(low, -5), max(high, 5)))
    labels = [f" {_label(sensor.name)}" for sensor in comparison.sensors]  # `_x` would be hidden
    axes.legend(lines, labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return figure


def _label(topic: str) -> str:
    """matplotlib reads text between dollar signs as mathematics."""
    text = printable(topic)
    return (text if len(text) <= _MAX_LABEL else f"…{text[-_MAX_LABEL:]}").replace("$", r"\$")


def _svg(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
    return file.getvalue()
