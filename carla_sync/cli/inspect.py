"""Defines the `carla-sync inspect` command."""

from collections.abc import Iterator
from pathlib import Path
from textwrap import indent
from typing import TYPE_CHECKING, Any

import click

from carla_sync.cli.help import command
from carla_sync.cli.options import (
    matching_from,
    matching_options,
    projection_from,
    projection_options,
)
from carla_sync.cli.printing import progress_bar, worded
from carla_sync.files.output import new_file, require_new_file
from carla_sync.files.text import printable, table

if TYPE_CHECKING:
    from carla_sync.bags.bag import Bag
    from carla_sync.dataset.cameras.projection import ProjectionOptions
    from carla_sync.dataset.matching_options import Matching
    from carla_sync.inspection.inspector import Inspection
    from carla_sync.inspection.report import BagReport


@command("carla-sync inspect run1 --html report.html")
@click.argument("bag_path", metavar="BAG", type=Path)
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@click.option(
    "--html",
    type=Path,
    metavar="FILE",
    help="Also write the report to this HTML file, with plots and pictures.",
)
@click.option(
    "--against",
    type=Path,
    metavar="OTHER",
    help="Compare the sensors with another bag's sensors, and report the differences.",
)
@click.option(
    "--check/--no-check",
    default=True,
    help="Search for errors in the cameras' calibration.  [default: on]",
)
@projection_options
@matching_options
def inspect(
    bag_path: Path,
    as_json: bool,
    html: Path | None,
    against: Path | None,
    check: bool,
    **options: Any,
) -> None:
    """Report a bag's rates, clocks and values, and any problems.

    BAG is a ROS 1 .bag, a rosbag2 folder, or a bare .mcap or .db3. The exit code is 1 if any
    finding is an error.

    Every topic is reported as recorded. The camera and matching options only choose the reference
    topic and how the sensors are checked.
    """
    from carla_sync.bags.bag_files import list_parts
    from carla_sync.dataset.cameras.projection import ProjectionOptions
    from carla_sync.dataset.matching_options import Matching
    from carla_sync.inspection.bag_comparison import compare

    matching, projection = matching_from(options), projection_from(options)
    if html:
        require_new_file(html)
    if against:
        list_parts(against)  # a wrong path should not wait for the first bag
    with _open(bag_path) as bag:
        inspection = _inspect(bag, matching, projection, check)
        report = inspection.report
        if against:
            with _open(against) as other_bag:
                other = _inspect(other_bag, Matching(), ProjectionOptions(), check).report
            report.against, other.comparison = other, compare(report, other)
        if html:
            from carla_sync.inspection.html_page import render_page

            new_file(html, render_page(inspection, worded).encode())
    click.echo(report.json_text().rstrip() if as_json else "\n".join(_lines(report)))
    if html and not as_json:
        click.echo(f"\nThe HTML report is in {printable(str(html))}.")
    if report.has_errors:
        click.get_current_context().exit(1)


def _open(path: Path) -> "Bag":
    from carla_sync.bags.bag import Bag

    with progress_bar("Reading", 1) as show:
        return Bag(path, show)


def _inspect(
    bag: "Bag", matching: "Matching", projection: "ProjectionOptions", check: bool
) -> "Inspection":
    from carla_sync.inspection.inspector import Inspection

    with progress_bar("Examining", 1) as show:
        inspection = Inspection(bag, matching, projection, show, check=check)
    for finding in inspection.report.findings:
        finding.message = worded(finding.note)
    return inspection


def _lines(report: "BagReport") -> Iterator[str]:
    from carla_sync.inspection.tables import OTHER_CLOCK, all_clear, headline, mount_rows, tables

    yield f"{printable(report.bag)}: {worded(headline(report))}"
    yield from ("", "Findings" if report.findings else all_clear(report))
    for finding in report.findings:
        title = f"  {finding.severity}: {finding.code} {finding.topic or ''}".rstrip()
        yield from map(printable, (title, f"    {finding.message}"))
    if mounts := list(mount_rows(report)):
        yield from ("", "Camera mounts")
    for _, words, camera, reason in mounts:
        yield from map(printable, (f"  {words}: {camera}", f"    {reason}"))
    for title, columns, rows, figures in tables(report):
        yield from ("", printable(title), indent(table(rows, columns, figures), "  "))
        if any(row[-1] == OTHER_CLOCK for row in rows):
            yield (
                f"  {OTHER_CLOCK}: the header stamps are over 10 s from the bag's receive times, "
                "so the latency is unknown. That does no harm if all sensors share one clock. If "
                "they do not, the findings report it."
            )
