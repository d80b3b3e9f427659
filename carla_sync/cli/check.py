"""Defines the `carla-sync check` command."""

import json
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from carla_sync.cli.help import command
from carla_sync.errors import BadInputError
from carla_sync.files.output import new_file, require_new_file
from carla_sync.files.text import printable, table

if TYPE_CHECKING:
    from carla_sync.simulation.audit import RigAudit, SensorAudit

_TEXT_COLUMNS = 86
# A camera has dozens of attributes. Of those left at their defaults, only these are shown.
_VIEW_ATTRIBUTES = ("image_size_x", "image_size_y", "fov")


@command("carla-sync check nuscenes --plot coverage.png")
@click.argument("rig_source", metavar="RIG")
@click.option(
    "--json", "as_json", is_flag=True, help="Print the report as JSON, with every attribute."
)
@click.option(
    "--plot",
    type=Path,
    metavar="FILE",
    help="Draw the sensors' coverage in this .png, .svg or .pdf file.",
)
def check(rig_source: str, as_json: bool, plot: Path | None) -> None:
    """Check a rig and show its rates, coverage and disk use.

    RIG is a rig file, or the name of a shipped rig such as default, kitti or nuscenes. No simulator
    is needed.
    """
    from carla_sync.rig.coverage import plot_coverage
    from carla_sync.rig.loading import load_rig
    from carla_sync.simulation.audit import audit

    rig = load_rig(rig_source)
    report = audit(rig)
    if plot:
        require_new_file(plot)
        if (file_format := plot.suffix[1:].lower()) not in ("png", "svg", "pdf", "jpg"):
            raise BadInputError(f"Cannot tell the format of {plot}; end it in .png, .svg or .pdf.")
        if not report.coverage:
            raise BadInputError("The rig has no camera, LiDAR or radar to draw; leave out --plot.")
        new_file(plot, plot_coverage(rig, file_format))
    click.echo(report.json_text().rstrip() if as_json else "\n".join(_lines(report)))


def _lines(report: "RigAudit") -> Iterator[str]:
    yield from _summary(report)
    for sensor_id, sensor in report.sensors.items():
        rows = (
            ("" if number else label, line)
            for label, text in _rows(sensor)
            for number, line in enumerate(textwrap.wrap(text, _TEXT_COLUMNS))
        )
        yield f"\n{sensor_id} ({sensor.type.value})\n{textwrap.indent(table(rows), '  ')}"


def _summary(report: "RigAudit") -> Iterator[str]:
    scenario, sync = report.scenario, report.sync
    caveat = ", but see the warnings below" if report.warnings else ""
    yield f"{printable(scenario.id)}: the rig is valid{caveat}"
    yield (
        f"Run: {scenario.duration:g} s at {scenario.tick_hz:g} ticks a second, synchronised to "
        f"{sync.reference} within {sync.threshold_ms:g} ms"
    )
    yield f"Disk: up to {report.disk_mb_per_minute:,.0f} MB a minute before compression"
    if renders := report.renders_per_s:
        yield (
            f"GPU load: CARLA renders {renders:g} images a simulated second, of which "
            f"{report.images_per_s:g} are recorded"
        )
        if renders > report.images_per_s:
            yield "  Cameras render on every tick, and ground truth can add hidden depth cameras."
    for family, found in report.coverage.items():
        overlaps, blind = (
            ", ".join(_sector(*sector) for sector in sectors) or "none"
            for sectors in (found.overlaps_deg, found.blind_deg)
        )
        covered = f"{found.covered_deg:g} degrees"
        yield f"Coverage, {family}: {covered}; overlaps {overlaps}; blind {blind}"
    if any(found.overlaps_deg or found.blind_deg for found in report.coverage.values()):
        yield "  Directions are degrees of yaw: 0 is ahead, 90 is right and -90 is left."
    yield from (f"Warning: {warning.sentence}" for warning in report.warnings)


def _sector(start_deg: float, end_deg: float) -> str:
    if end_deg > 180:
        return f"{start_deg:g} through the rear to {end_deg - 360:g}"
    return f"{start_deg:g} to {end_deg:g}"


def _rows(sensor: "SensorAudit") -> Iterator[tuple[str, str]]:
    from carla_sync.rig.attributes import ATTRIBUTES

    place = "fixed in the world at" if sensor.attach_to == "world" else "mount"
    yield place, " ".join(f"{name}={value:g}" for name, value in sensor.mount.items())
    if sensor.type.is_event:
        yield "rate", "a message only when something happens"
        return
    if sensor.flaws:
        yield "flaws", json.dumps(sensor.flaws).replace('"', "")[1:-1]
    ticks = sensor.ticks_per_message
    pace = "every tick" if ticks == 1 else f"every {ticks:.3g} ticks"
    rate = f"{sensor.rate_hz:g} Hz, {pace}{'' if ticks.is_integer() else ' on average'}"
    size = f"{sensor.messages:,} messages, up to {sensor.disk_mb_per_minute:,g} MB a minute"
    yield "rate", f"{rate}: {size}"
    if sensor.sweep:
        sweep = (
            f"{sensor.sweep}: {sensor.rays_per_tick:,} rays and {sensor.degrees_per_tick:g} "
            f"degrees a tick, {sensor.rays_per_turn:,} rays a turn; rounding per channel makes "
            f"CARLA cast {sensor.rays_cast_per_tick:,} a tick"
        )
        yield "sweep", sweep
    elif sensor.rays_per_tick is not None:
        yield "rays", f"{sensor.rays_per_tick:,} in each message"
    shown = [
        f"{name}={value}"
        for name, value in sensor.attributes.items()
        if not sensor.type.is_camera
        or name in _VIEW_ATTRIBUTES
        or value != ATTRIBUTES[sensor.type][name].default
    ]
    if hidden := len(sensor.attributes) - len(shown):
        shown.append(f"and {hidden} more at their defaults (see --json)")
    yield "attributes", " ".join(shown)
