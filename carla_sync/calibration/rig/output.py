"""Writes the folder of `calibrate rig`: a file for each sensor, rig.json, rig.urdf and a report."""

from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from carla_sync.calibration.results import roll_pitch_yaw, write_calibration
from carla_sync.calibration.rig.parts import RigCalibration
from carla_sync.files.output import new_folder, write_new
from carla_sync.files.text import printable
from carla_sync.geometry.transforms import Array, inverse


def write_rig(folder: Path, rig: RigCalibration, page: str) -> None:
    with new_folder(folder) as draft:
        for part in rig.parts:
            if part.calibration and part.file:
                write_calibration(draft / part.file, part.calibration)
        write_new(draft / "rig.json", rig.json_text().encode())
        write_new(draft / "rig.urdf", urdf(rig))
        write_new(draft / "report.html", page.encode())


def urdf(rig: RigCalibration) -> bytes:
    robot = ElementTree.Element("robot", name="rig")
    ElementTree.SubElement(robot, "link", name=printable(rig.lidar_frame))
    for link, parent_from_child, parent, child in _joints(rig):
        numbers = parent_from_child[:3, 3], roll_pitch_yaw(parent_from_child)
        xyz, rpy = (" ".join(f"{n:.9f}" for n in row) for row in numbers)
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
    """Yields each URDF joint as its new link, parent_from_child, the parent and the child. A sensor
    with no result keeps its recorded transform, and one whose tf frame is missing or belongs to
    another sensor gets a link named after the sensor."""
    taken = {rig.lidar_frame}
    for part in sorted(rig.parts, key=lambda p: (p.kind == "radar", p.outcome == "undetermined")):
        pose = part.calibration.sensor_from_lidar if part.calibration else part.recorded
        if pose is None or (part.fits_on_tf and part.frame_id and part.frame_id in taken):
            continue
        vehicle = part.calibration.sensor_frame if part.calibration else rig.parts[0].frame_id
        if part.kind == "radar" and vehicle not in taken:
            continue
        link = part.frame_id or part.name
        while link in taken:
            link = f"{link}_{part.name}"
        taken.add(link)
        if part.kind == "vehicle":
            yield link, pose, link, rig.lidar_frame
        elif part.kind == "radar":
            yield link, pose, vehicle, link
        else:
            yield link, pose if part.kind == "lidar" else inverse(pose), rig.lidar_frame, link
