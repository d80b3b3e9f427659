"""`carla-sync check`."""

import json
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from carla_sync.errors import BadInputError


@click.command()
@click.argument("rig_source", metavar="RIG")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
@click.option("--plot", type=Path, metavar="FILE", help="Draw the coverage: .png, .svg or .pdf.")
def check(rig_source: str, as_json: bool, plot: Path | None) -> None:
    """Audit a rig, with no simulator."""
    from carla_sync.rig.audit import audit
    from carla_sync.rig.loading import load_rig

    rig = load_rig(rig_source)
    report = audit(rig)
    if plot:
        from carla_sync.rig.coverage_plot import plot_coverage

        if plot.exists() and plot.stat().st_size:
            raise BadInputError(
                f"{plot} already exists and is never overwritten; choose a new path."
            )
        if plot.suffix.lower() not in (".png", ".svg", ".pdf", ".jpg"):
            raise BadInputError(f"Cannot tell the format of {plot}; end it in .png, .svg or .pdf.")
        if not report["coverage"]:
            raise BadInputError("The rig has no camera, LiDAR or radar to draw; leave out --plot.")
        try:
            plot.parent.mkdir(parents=True, exist_ok=True)
            plot_coverage(rig, plot)
        except OSError as error:
            raise BadInputError(f"Cannot write {plot}: {error.strerror}.") from None
    click.echo(json.dumps(report, indent=2) if as_json else "\n".join(_lines(report)))


def _lines(report: dict[str, Any]) -> Iterator[str]:
    scenario, sync = report["scenario"], report["sync"]
    yield (
        f"{scenario['id']}: {scenario['duration']:g} s at {scenario['tick_hz']:g} ticks a second, "
        f"matched to {sync['reference']} within {sync['threshold_ms']:g} ms"
    )
    for sensor_id, sensor in report["sensors"].items():
        yield f"\n{sensor_id} ({sensor['type']})"
        for label, text in _rows(sensor):
            yield textwrap.fill(
                text, 100, initial_indent=f"  {label:<12}", subsequent_indent=" " * 14
            )
    yield f"\nDisk: up to {report['disk_mb_per_minute']:,.0f} MB a minute before compression"
    for group, found in report["coverage"].items():
        overlaps, blind = (
            ", ".join(f"{start:g} to {end:g}" for start, end in found[key]) or "none"
            for key in ("overlaps_deg", "blind_deg")
        )
        covered = f"{found['covered_deg']:g} degrees"
        yield f"Coverage, {group}: {covered}; overlaps {overlaps}; blind {blind}"
    yield from (f"Warning: {warning}" for warning in report["warnings"])


def _rows(sensor: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "mount", " ".join(f"{name}={value:g}" for name, value in sensor["mount"].items())
    ticks = sensor["ticks_per_message"]
    pace = "every tick" if ticks == 1 else f"every {ticks:.3g} ticks"
    yield (
        "rate",
        (
            f"{sensor['rate_hz']:g} Hz, {pace}{'' if ticks.is_integer() else ' on average'}: "
            f"{sensor['messages']:,} messages, up to {sensor['disk_mb_per_minute']:,g} MB a minute"
        ),
    )
    if "sweep" in sensor:
        yield (
            "sweep",
            (
                f"{sensor['sweep']}: {sensor['rays_per_tick']:,} rays and "
                f"{sensor['degrees_per_tick']:g} degrees a tick, "
                f"{sensor['rays_per_turn']:,} rays a turn; rounding per channel "
                f"makes CARLA cast {sensor['rays_cast_per_tick']:,} a tick"
            ),
        )
    elif "rays_per_tick" in sensor:
        yield "rays", f"{sensor['rays_per_tick']:,} a tick, and so a message"
    yield "attributes", " ".join(f"{name}={value}" for name, value in sensor["attributes"].items())
    by_release: dict[str, list[str]] = {}
    for name, defaults in sensor["carla_defaults_that_differ"].items():
        for release in defaults.keys() - {"0.9.15"}:
            by_release.setdefault(release, []).append(f"{name}={defaults[release]}")
    for release, settings in sorted(by_release.items()):
        yield f"on {release}", f"CARLA's own defaults differ: {' '.join(settings)}"
