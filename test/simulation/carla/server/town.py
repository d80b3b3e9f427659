"""The map: what stands in it, where vehicles drive, and the files that the client asks for."""

import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from carla_sync.geometry.handedness import CarlaPose
from carla_sync.rig.model import Scenario
from carla_sync.simulation.builtin.street import build_street
from carla_sync.simulation.builtin.world import Body

LATITUDE_DEG, LONGITUDE_DEG = 49.0, 8.0
# The maps, by the span in y of their one pavement. The first is loaded at the start.
PAVEMENTS_Y_M = {"Town10HD_Opt": (23.0, 26.0), "Town05": (-26.0, -23.0), "Town12": (23.0, 26.0)}


class Light(NamedTuple):
    pose: CarlaPose
    # A centre in the light's frame, and half a size.
    trigger_volume: tuple
    # The same for each head, in the world. None if the server refuses to give them.
    heads: Sequence | None
    # By time: 0 for red, 1 for yellow, 2 for green and 3 for off.
    state: Callable


@dataclass(frozen=True)
class Town:
    scenery: Sequence
    # Scenery too, but listed as environment objects.
    parked: Sequence
    # One motion per spawn point, which a vehicle follows once it is on autopilot.
    routes: Sequence
    lights: Sequence[Light] = ()
    # The only vehicle blueprint on offer, if not the release's usual ones.
    vehicle: str | None = None
    # Where a large map's engine has moved its own origin to.
    local_origin_m: tuple = (0.0, 0.0, 0.0)
    # Measurements to serve in place of ray-cast ones: (blueprint id, mount) -> raw data or None.
    replayed: Callable = lambda _name, _mount: None


def street():
    world = build_street(Scenario(traffic_density=1, walkers=0)).world
    traffic = [body for body in world.bodies if body.actor_id and not body.is_parked]
    parked = [body for body in world.bodies if body.is_parked and body.blocks[0].tag == "Car"]
    return Town(
        scenery=[body for body in world.bodies if not body.actor_id],
        parked=[Body(car.blocks, car.motion) for car in parked],
        routes=[world.ego.motion, *(car.motion for car in traffic)][:10],
    )


def opendrive(radius_m=34.0):
    """A ring of two half circles. With no dead end, the traffic manager removes nobody."""
    length_m = math.pi * radius_m
    lane = """<lane id="{0}" type="driving" level="false">
        <link><predecessor id="{0}"/><successor id="{0}"/></link>
        <width sOffset="0" a="3.5" b="0" c="0" d="0"/>
        <roadMark sOffset="0" type="broken" width="0.15"/></lane>"""
    roads = "".join(
        f"""<road name="half" id="{this}" length="{length_m}" junction="-1">
        <link><predecessor elementType="road" elementId="{other}" contactPoint="end"/>
          <successor elementType="road" elementId="{other}" contactPoint="start"/></link>
        <planView><geometry s="0" x="0" y="{y_m}" hdg="{heading}" length="{length_m}">
          <arc curvature="{1 / radius_m}"/></geometry></planView>
        <elevationProfile><elevation s="0" a="0" b="0" c="0" d="0"/></elevationProfile>
        <lanes><laneOffset s="0" a="0" b="0" c="0" d="0"/><laneSection s="0">
          <left>{lane.format(1)}</left>
          <center><lane id="0" type="none" level="false">
            <roadMark sOffset="0" type="solid" width="0.15"/></lane></center>
          <right>{lane.format(-1)}</right></laneSection></lanes></road>"""
        for this, other, y_m, heading in ((1, 2, -radius_m, 0), (2, 1, radius_m, math.pi))
    )
    origin = (
        f"<geoReference><![CDATA[+lat_0={LATITUDE_DEG} +lon_0={LONGITUDE_DEG}]]></geoReference>"
    )
    return f'<OpenDRIVE><header revMajor="1" revMinor="4">{origin}</header>{roads}</OpenDRIVE>'


def navigation_mesh(y_m, x_m=(-22.0, 22.0)):
    """One stretch of pavement, as a Detour tile with a single polygon. Detour's y is up."""
    low, high = (x_m[0], -1, y_m[0]), (x_m[1], 1, y_m[1])
    corners = [(x_m[i], 0, y_m[j]) for i, j in ((0, 0), (0, 1), (1, 1), (1, 0))]
    # Polygons, vertices, links, detail meshes, vertices and triangles, tree nodes, off-mesh links.
    counts = (1, 4, 4, 1, 0, 2, 0, 0, 1)
    pavement_flag, pavement_area = 2, 1
    tile = b"".join(
        [
            struct.pack(
                "<4s5i9i10f", b"VAND", 7, 0, 0, 0, 0, *counts, 1.8, 0.3, 0.3, *low, *high, 1
            ),
            *(struct.pack("<3f", *corner) for corner in corners),
            struct.pack("<I6H12xHBB", 0, 0, 1, 2, 3, 0, 0, pavement_flag, 4, pavement_area),
            bytes(4 * 12),
            struct.pack("<IIBB2x", 0, 0, 0, 2),
            bytes([0, 1, 2, 0b000101, 0, 2, 3, 0b010100]),
        ]
    )
    header = struct.pack("<4sii5fii", b"TESM", 1, 1, *low, 100, 100, 1, 2)
    return header + struct.pack("<Ii", 1 << 1, len(tile)) + tile
