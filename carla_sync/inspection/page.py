"""The report as one HTML page that needs nothing else."""

from base64 import b64encode

import jinja2

from carla_sync.files.text import printable
from carla_sync.inspection import tables
from carla_sync.inspection.plots import plots
from carla_sync.inspection.report import Inspection


def render_page(inspection: Inspection) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("carla_sync.inspection", "templates"),
        autoescape=True,
        finalize=lambda value: printable(value) if isinstance(value, str) else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    return environment.get_template("report.html").render(
        report=inspection.report,
        headline=tables.headline(inspection.report),
        all_clear=tables.all_clear(inspection.report),
        mounts=list(tables.mount_rows(inspection.report)),
        tables=tables.tables(inspection.report),
        differs=tables.DIFFERS,
        plots=[(plot, b64encode(plot.svg).decode()) for plot in plots(inspection)],
        overlays=[(caption, b64encode(jpeg).decode()) for caption, jpeg in inspection.overlays],
        why_no_overlays=inspection.why_no_overlays,
    )
