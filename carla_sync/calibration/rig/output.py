"""The folder of `calibrate rig`: a file for each sensor, rig.json, rig.urdf and report.html."""

import warnings
from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from xml.etree import ElementTree

import jinja2
import numpy as np
from scipy.spatial.transform import Rotation

from carla_sync.calibration.results import TimedCalibration, write_calibration
from carla_sync.calibration.rig.calibrate import RigCalibration, RigPart
from carla_sync.calibration.uncertainty import change_between
from carla_sync.errors import Note
from carla_sync.files.output import new_folder, write_new
from carla_sync.files.text import printable
from carla_sync.geometry.transforms import Array, inverse

HEADER = "sensor", "kind", "outcome", "turned deg", "+/-", "moved cm", "+/-", "add to stamps ms"

_PAGE = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{{ rig.source }}: calibration</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1a202c; background: #fff; max-width: 1240px;
       margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere; }
h1 { font-size: 1.5rem; margin-bottom: .2rem; }
h2 { font-size: 1.1rem; margin: 2rem 0 .3rem; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { text-align: left; padding: .2rem .6rem; border-bottom: 1px solid #e2e8f0; }
tr > :nth-child(n+4) { text-align: right; }
.doubt { border-left: 4px solid #b7791f; background: #fffaf0; padding: .5rem .8rem; }
.pair { display: grid; grid-template-columns: 1fr 1fr; gap: .5rem; }
figure { margin: 0; } img { width: 100%; } pre { white-space: pre-wrap; }
</style>
<h1>{{ rig.source }}</h1>
<p>Each sensor is placed against {{ rig.lidar }}, and that against the vehicle. Turns and moves
are from the recorded transforms. Each +/- is the largest standard deviation of three axes.</p>
<table>
<tr>{% for cell in header %}<th>{{ cell }}</th>{% endfor %}</tr>
{% for row in rows %}<tr>{% for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}
</table>
<h2>Not determined, and other warnings</h2>
{% for part in rig.parts %}{% for note in part.warnings %}
<p class="doubt"><strong>{{ part.name }}</strong>: {{ worded(note) }}</p>
{% endfor %}{% endfor %}
{% for part in rig.parts if part.calibration %}
<h2>{{ part.name }}: {{ part.outcome }}</h2>
<pre>{% for line in lines(part.kind, part.calibration) %}{{ line }}
{% endfor %}</pre>
{% set pair = part.calibration.overlays[part.calibration.overlays | length // 2] %}
<div class="pair">{% for when in ("before", "after") %}
<figure><figcaption>{{ when }}</figcaption>
<img alt="{{ part.name }}, {{ when }}" src="data:image/jpeg;base64,{{ base64(pair[when]) }}">
</figure>{% endfor %}</div>
{% endfor %}
</html>
"""


def write_rig(
    folder: Path,
    rig: RigCalibration,
    lines: Callable[..., Iterable[str]],
    worded: Callable[[Note], str],
) -> None:
    """`lines` gives the text of a kind of calibration, and `worded` that of a note."""
    environment = jinja2.Environment(
        autoescape=True,
        finalize=lambda value: printable(value) if isinstance(value, str) else value,
        undefined=jinja2.StrictUndefined,
    )
    page = environment.from_string(_PAGE).render(
        rig=rig,
        header=HEADER,
        rows=map(table_row, rig.parts),
        lines=lines,
        worded=worded,
        base64=lambda data: b64encode(data).decode(),
    )
    with new_folder(folder) as draft:
        for part in rig.parts:
            if part.calibration and part.file:
                write_calibration(draft / part.file, part.calibration)
        write_new(draft / "rig.json", rig.json_text().encode())
        write_new(draft / "rig.urdf", urdf(rig))
        write_new(draft / "report.html", page.encode())


def table_row(part: RigPart) -> list[str]:
    figures, offset = np.full(4, np.nan), "-"
    if found := part.calibration:
        figures[1::2] = found.uncertainty.rotation_deg.max(), found.uncertainty.translation_m.max()
        if part.recorded is not None:
            turn, shift_m = change_between(part.recorded, found.sensor_from_lidar).reshape(2, 3)
            figures[::2] = np.degrees(np.linalg.norm(turn)), np.linalg.norm(shift_m)
    if isinstance(found, TimedCalibration) and found.time_offset_s is not None:
        offset = (
            f"{1e3 * found.time_offset_s:.1f} +/- {1e3 * (found.time_offset_deviation_s or 0):.1f}"
        )
    cells = (
        f"{figure:.{digits}f}" if np.isfinite(figure) else "-"
        for figure, digits in zip(figures * (1, 1, 100, 100), (2, 2, 1, 1), strict=True)
    )
    return [part.name, part.kind, part.outcome, *cells, offset]


def urdf(rig: RigCalibration) -> bytes:
    robot = ElementTree.Element("robot", name="rig")
    ElementTree.SubElement(robot, "link", name=printable(rig.lidar_frame))
    for link, parent_from_child, parent, child in _joints(rig):
        with warnings.catch_warnings():
            # At a pitch of 90 degrees the angles are not unique, but still right.
            warnings.filterwarnings("ignore", "Gimbal lock")
            rpy = Rotation.from_matrix(parent_from_child[:3, :3]).as_euler("xyz")
        xyz, rpy = (" ".join(f"{n:.9f}" for n in row) for row in (parent_from_child[:3, 3], rpy))
        ElementTree.SubElement(robot, "link", name=printable(link))
        joint = ElementTree.SubElement(
            robot, "joint", name=printable(f"{child}_joint"), type="fixed"
        )
        ElementTree.SubElement(joint, "parent", link=printable(parent))
        ElementTree.SubElement(joint, "child", link=printable(child))
        ElementTree.SubElement(joint, "origin", xyz=xyz, rpy=rpy)
    ElementTree.indent(robot)
    return b'<?xml version="1.0"?>\n' + ElementTree.tostring(robot) + b"\n"


def _joints(rig: RigCalibration) -> Iterator[tuple[str, Array, str, str]]:
    """The new link, parent from child, the parent and the child. A sensor with no result keeps its
    recorded transform, and one whose frame is taken goes by its name."""
    taken = {rig.lidar_frame}
    for part in rig.parts:
        pose = part.calibration.sensor_from_lidar if part.calibration else part.recorded
        if pose is None:
            continue
        link = part.frame_id or part.name
        while link in taken:
            link = f"{link}_{part.name}"
        taken.add(link)
        if part.kind == "vehicle":
            yield link, pose, link, rig.lidar_frame
        else:
            yield link, pose if part.kind == "lidar" else inverse(pose), rig.lidar_frame, link
