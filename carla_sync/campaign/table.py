"""A campaign's listing, as a table for a person."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from carla_sync.campaign.folder import FILE_NAME, Entry

_MAX_ROWS = 100


def summarise(folder: Path, listing: dict[str, Any]) -> Iterator[str]:
    runs = listing["runs"]
    complete = sum(run["status"] == "complete" for run in runs)
    classes = sorted({name for run in runs for name in run.get("classes", ())})
    shown = runs if len(runs) <= _MAX_ROWS else [r for r in runs if r["failures"]][:_MAX_ROWS]
    rows = [
        ["run", "status", "frames", "incomplete", "max gap ms", "failures", *classes],
        *([run["name"], run["status"], *_figures([run], classes)] for run in shown),
        ["total", "", *_figures(runs, classes)],
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield from (f"{folder}: {complete:,} of {len(runs):,} runs complete", "")
    for row in rows:
        cells = enumerate(zip(row, widths, strict=True))
        yield "  ".join(c.ljust(width) if n < 2 else c.rjust(width) for n, (c, width) in cells)
    notes = [
        *(f"{r['name']}: {r['failures'][-1]['reason']}" for r in shown if r["status"] == "failed"),
        *(f"{server} was set aside: {why}" for server, why in listing["set_aside"].items()),
    ]
    if len(shown) < len(runs):
        notes.append(f"{len(runs) - len(shown):,} more runs are in {folder / FILE_NAME}.")
    if notes:
        yield from ("", *notes)


def _figures(runs: Sequence[Entry], classes: Sequence[str]) -> list[str]:
    objects: Counter[str] = Counter()
    for run in runs:
        objects.update(run.get("classes", {}))
    return [
        f"{sum(run.get('frames', 0) for run in runs):,}",
        f"{sum(run.get('incomplete_frames', 0) for run in runs):,}",
        f"{max(run.get('max_gap_ms', 0) for run in runs):.1f}",
        f"{sum(len(run['failures']) for run in runs):,}",
        *(f"{objects[name]:,}" for name in classes),
    ]
