"""Renders the report as one self-contained HTML page, whose size does not grow with the bag."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from carla_sync.alignment.drift import ALIGNED, MISALIGNED, UNKNOWN
from carla_sync.errors import Note
from carla_sync.files import pages
from carla_sync.files.pages import PLOT_COLOUR, PLOT_WIDTH_IN, Html, Tone, plot_label
from carla_sync.geometry.transforms import Array
from carla_sync.inspection import tables
from carla_sync.inspection.clocks import ClockComparison
from carla_sync.inspection.contents import content_sections
from carla_sync.inspection.inspector import Inspection
from carla_sync.inspection.report import BagReport
from carla_sync.sync import clocks

_TIME_BINS, _GAP_BINS, _DRIFT_POINTS = 900, 41, 120
_LEAST_DRIFT_MS = 0.5
_MOUNT_TONES: dict[str, Tone] = {ALIGNED: "good", MISALIGNED: "error", UNKNOWN: "unknown"}


def render_page(inspection: Inspection, worded: Callable[[Note], str]) -> str:
    """Returns the page's HTML. The bag must still be open. `worded` turns a note into text."""
    report = inspection.report
    parts = [
        pages.paragraph(worded(tables.headline(report))),
        *_findings(report),
        *content_sections(inspection, worded),
    ]
    if report.messages:
        caption = "When messages were received. White is silence, and red marks a clock jump."
        parts += pages.heading("Timeline"), pages.plot(partial(_timeline, inspection), caption)
    parts += _gaps(inspection)
    if inspection.clocks:
        parts += _drift(inspection.clocks, inspection.start_ns)
    for title, columns, rows, figures in tables.tables(report):
        differing = {number for number, row in enumerate(rows) if row[-1] == tables.DIFFERS}
        parts += pages.heading(title), pages.table(rows, columns, figures, differing)
    return pages.page(report.bag, parts)


def _findings(report: BagReport) -> Iterator[Html]:
    yield pages.heading("Findings")
    for finding in report.findings:
        title = f"{finding.severity}: {finding.code}"
        yield pages.notice(finding.severity, finding.message, title, finding.topic or "")
    if not report.findings:
        yield pages.notice("good", tables.all_clear(report))
    if mounts := list(tables.mount_rows(report)):
        yield pages.heading("Camera mounts")
    for state, words, camera, reason in mounts:
        yield pages.notice(_MOUNT_TONES[state], reason, words, camera)


def _timeline(inspection: Inspection) -> Figure:
    timings = [timing for timing in inspection.timings if len(timing.topic)]
    figure = Figure((PLOT_WIDTH_IN, 0.7 + 0.24 * len(timings)), constrained_layout=True)
    axes = figure.subplots()
    duration_s = max(inspection.report.duration_s, 1e-3)
    bin_s = duration_s / _TIME_BINS
    for row, timing in enumerate(timings):
        times_s = np.clip((timing.topic.arrival_ns - inspection.start_ns) / 1e9, 0, duration_s)
        bins = np.unique((times_s / bin_s).astype(int))
        runs = np.split(bins, np.flatnonzero(np.diff(bins) > 1) + 1)
        bars = [(run[0] * bin_s, len(run) * bin_s) for run in runs]
        axes.broken_barh(bars, (row - 0.35, 0.7), color=PLOT_COLOUR, linewidth=0.3)
        jumps_s = [(timing.arrival_ns[j.at] - inspection.start_ns) / 1e9 for j in timing.jumps[:99]]
        axes.vlines(jumps_s, row - 0.5, row + 0.5, color="#c53030", linewidth=2)
    axes.set_yticks(range(len(timings)), [plot_label(timing.name) for timing in timings])
    axes.set(xlim=(-4 * bin_s, duration_s + 4 * bin_s), ylim=(len(timings) - 0.4, -0.6))
    axes.set_xlabel("seconds into the bag")
    return figure


def _gaps(inspection: Inspection) -> Iterator[Html]:
    """Yields histograms of the gaps between each sensor's stamps and the reference's, and a table
    of the constant gaps."""
    histograms, constant = {}, []
    for name, gaps_ns in inspection.pair_gaps_ns.items():
        if not len(gaps_ms := gaps_ns / 1e6):
            continue
        # Drop-outs give a long tail, which is gathered into the outermost bars.
        low_ms, high_ms = np.percentile(gaps_ms, (2.5, 97.5))
        margin_ms = max(0.2 * (high_ms - low_ms), 1.0)
        span_ms = low_ms - margin_ms, high_ms + margin_ms
        counts, edges_ms = np.histogram(gaps_ms.clip(*span_ms), _GAP_BINS, span_ms)
        if np.count_nonzero(counts) > 1:
            histograms[name] = counts, edges_ms
        else:
            constant.append((name, f"{gaps_ms.min():,.2f}", f"{gaps_ms.max():,.2f}"))
    if histograms or constant:
        yield pages.heading("Gaps within pairs")
        yield pages.paragraph(
            f"For each message of {inspection.report.reference}, the gap is another topic's "
            "nearest stamp minus that message's stamp."
        )
    if histograms:
        yield pages.plot(
            partial(_histograms, histograms),
            "Histograms of the gaps, for the topics whose gap varies.",
        )
    if constant:
        yield pages.table(constant, ("topic with a steady gap", "min ms", "max ms"), figures=2)


def _histograms(histograms: Mapping[str, tuple[Array, Array]]) -> Figure:
    rows = -(-len(histograms) // 3)
    figure = Figure((PLOT_WIDTH_IN, 1.9 * rows), constrained_layout=True)
    for number, (name, (counts, edges_ms)) in enumerate(histograms.items(), 1):
        axes = figure.add_subplot(rows, 3, number)
        axes.stairs(counts, edges_ms, fill=True, color=PLOT_COLOUR)
        axes.set_title(plot_label(name), fontsize=9)
        axes.set(xlabel="ms", ylabel="frames")
    return figure


def _drift(comparison: ClockComparison, start_ns: int) -> Iterator[Html]:
    curves = {}
    for sensor in comparison.sensors:
        times_ns, leads_ns = clocks.leads_ns(sensor.longest)
        if slip := comparison.slips[sensor.name]:
            times_ns, leads_ns = slip[0] - clocks.offset_ns(sensor.longest), slip[1]
        count = min(_DRIFT_POINTS, max(len(times_ns) // 5, 1))
        times_s, leads_ms = (
            np.array([np.median(part) for part in np.array_split(values, count)])
            for values in ((times_ns - start_ns) / 1e9, (leads_ns - leads_ns[0]) / 1e6)
        )
        curves[sensor.name] = times_s, leads_ms - leads_ms[0]
    yield pages.heading("Drift")
    if all(abs(moved_ms).max() < _LEAST_DRIFT_MS for _, moved_ms in curves.values()):
        yield pages.paragraph(
            f"Every sensor's stamps drift by less than {_LEAST_DRIFT_MS} ms against receive time."
        )
        return
    caption = (
        "The change in each sensor's header stamp minus receive time, since the start of the bag. "
        "Lines that diverge show clocks that drift apart."
    )
    yield pages.plot(partial(_drift_plot, curves), caption)


def _drift_plot(curves: Mapping[str, tuple[Array, Array]]) -> Figure:
    figure = Figure((PLOT_WIDTH_IN, max(3.0, 0.2 * len(curves) + 0.5)), constrained_layout=True)
    axes = figure.subplots()
    lines = [axes.plot(*xy, marker=".", markersize=3, linewidth=1)[0] for xy in curves.values()]
    low, high = axes.get_ylim()
    axes.set(xlabel="seconds into the bag", ylabel="ms", ylim=(min(low, -5), max(high, 5)))
    labels = [f" {plot_label(name)}" for name in curves]  # `_x` would be hidden
    axes.legend(lines, labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return figure
