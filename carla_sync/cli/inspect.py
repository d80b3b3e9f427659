"""`carla-sync inspect`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from carla_sync.cli.printing import progress_bar
from carla_sync.errors import BadInputError, CarlaSyncError

if TYPE_CHECKING:
    from carla_sync.inspection.report import Inspection


@click.command()
@click.argument("bag_path", metavar="BAG", type=Path)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
@click.option("--html", type=Path, metavar="FILE", help="Also write a page with plots.")
@click.option("--against", type=Path, metavar="OTHER", help="Set another bag's sensors beside it.")
def inspect(bag_path: Path, as_json: bool, html: Path | None, against: Path | None) -> None:
    """Report a bag's rates, clocks and values, and what is wrong with them.

    BAG is a ROS 1 .bag, a rosbag2 folder, or a bare .mcap or .db3. The exit code is 1 if a
    finding is an error.
    """
    from carla_sync.bags.bag_files import list_parts
    from carla_sync.files.text import printable
    from carla_sync.inspection.comparison import compare

    if html:
        _require_new_file(html)
    if against:
        list_parts(against)  # a wrong path should not wait for the first bag
    inspection = _inspect(bag_path, with_overlays=html is not None)
    report = inspection.report
    if against:
        other = _inspect(against).report
        report["against"] = other | {"comparison": compare(report, other)}
    if html:
        _write_page(html, inspection)
    if as_json:
        click.echo(json.dumps(report, indent=2, allow_nan=False))
    else:
        click.echo("\n".join(map(printable, _lines(report))))
    if any(finding["severity"] == "error" for finding in report["findings"]):
        click.get_current_context().exit(1)


def _inspect(path: Path, *, with_overlays: bool = False) -> "Inspection":
    from carla_sync.bags.bag import Bag
    from carla_sync.inspection.report import Inspection

    with progress_bar("Reading", 1) as show:
        bag = Bag(path, show)
    with bag, progress_bar("Examining", 1) as show:
        inspection = Inspection(bag, show)
        if with_overlays:
            from carla_sync.alignment.thumbnails import glimpses

            inspection.overlays, inspection.why_no_overlays = glimpses(bag)
        return inspection


def _require_new_file(path: Path) -> None:
    from carla_sync.files.output import require_new_folder

    if path.is_dir():
        raise BadInputError(f"{path} is a folder; give --html the name of a new file.")
    if not path.is_file() or path.stat().st_size:
        require_new_folder(path)


def _write_page(path: Path, inspection: "Inspection") -> None:
    from carla_sync.files.output import replace_text
    from carla_sync.inspection.page import render_page

    page = render_page(inspection)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_text(path, page)
    except OSError as error:
        raise CarlaSyncError(f"Cannot write {path}: {error.strerror}.") from None


def _lines(report: dict[str, Any]) -> Iterator[str]:
    from carla_sync.inspection.tables import all_clear, headline, mount_rows, tables

    yield f"{report['bag']}: {headline(report)}"
    for table in tables(report):
        yield from ("", table.title)
        rows = [table.columns, *table.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            cells = (
                cell.ljust(width) if i < table.first_number else cell.rjust(width)
                for i, (cell, width) in enumerate(zip(row, widths, strict=True))
            )
            yield f"  {'  '.join(cells)}".rstrip()
    if report["mounts"]:
        yield from ("", "Camera mounts")
    for _, words, camera, reason in mount_rows(report):
        yield from (f"  {words}: {camera}", f"    {reason}")
    yield from ("", "Findings" if report["findings"] else all_clear(report))
    for finding in report["findings"]:
        yield f"  {finding['severity']}: {finding['code']} {finding['topic'] or ''}".rstrip()
        yield f"    {finding['message']}"
