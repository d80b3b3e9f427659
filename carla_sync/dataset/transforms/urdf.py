"""Reads the fixed transforms in a URDF robot description."""

from collections.abc import Iterator
from contextlib import suppress
from xml.etree import ElementTree

import numpy as np

from carla_sync.dataset.transforms.links import StaticTransform
from carla_sync.messages.cdr import frame_name


def fixed_joints(urdf: str) -> Iterator[StaticTransform]:
    """Yields what robot_state_publisher would send on /tf_static, less any malformed joint."""
    from scipy.spatial.transform import Rotation

    if "<!ENTITY" in urdf:  # a URDF declares none, and they can expand without bound
        return
    try:
        robot = ElementTree.fromstring(urdf.strip())
    except (ElementTree.ParseError, ValueError):
        return
    for joint in robot.iterfind("joint[@type='fixed']"):
        parts = {part.tag: part.attrib for part in joint}
        with suppress(KeyError, ValueError):
            parent, child = (frame_name(parts[end]["link"]) for end in ("parent", "child"))
            texts = (parts.get("origin", {}).get(key, "0 0 0") for key in ("xyz", "rpy"))
            xyz, rpy = (np.array(text.split(), float).reshape(3) for text in texts)
            if parent and child and np.isfinite([xyz, rpy]).all():
                xyzw = Rotation.from_euler("xyz", rpy).as_quat()
                yield StaticTransform(parent, child, tuple(xyz.tolist()), tuple(xyzw.tolist()))
