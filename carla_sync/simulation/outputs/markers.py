"""Publishes markers with which rviz2, Foxglove and Lichtblick draw the ground truth and the
roads."""

import logging
from collections.abc import Iterator

from carla_sync.errors import BadInputError
from carla_sync.geometry.handedness import ros_matrix
from carla_sync.geometry.transforms import Array
from carla_sync.messages import cdr, markers, topics
from carla_sync.messages.motion import Placement
from carla_sync.rig.model import Rig
from carla_sync.simulation.ground_truth import boxes_3d
from carla_sync.simulation.outputs.base import Output, When, scene_rate_hz
from carla_sync.simulation.protocol import WorldInfo
from carla_sync.simulation.sensors.base import BOXES_BYTES, SMALL_MESSAGE_BYTES, Step

log = logging.getLogger(__name__)

# This holds all of an ordinary town, and keeps a large map from delaying the first tick.
_MAP_REACH_M = 2000.0


def scene_markers(topic: str, rig: Rig) -> Iterator[Output]:
    """Draws the ego, and the boxes and traffic lights if the run records them."""
    when = When.WITH_SCENE if scene_rate_hz(rig) else When.EVERY_TICK
    has_boxes = when is When.WITH_SCENE and rig.recording.boxes != "none"

    def encode(step: Step) -> bytes:
        drawn = []
        if step.world.ego_box:
            centre, extent_m = step.world.ego_box
            in_map = Placement.of(step.world_from_ego @ ros_matrix(centre))
            drawn.append(markers.ego_marker(in_map, [2 * half_m for half_m in extent_m]))
        if has_boxes:
            drawn += markers.box_markers(boxes_3d(step.nearby_objects, None))
            drawn += markers.light_markers(step.light_heads)
        return markers.encode_markers(step.stamp_ns, topics.MAP_FRAME, drawn)

    yield Output(
        topic, cdr.MARKERS, when, encode, BOXES_BYTES if has_boxes else SMALL_MESSAGE_BYTES
    )


def map_markers(topic: str, world: WorldInfo | None) -> Iterator[Output]:
    """Draws the lanes, crossings and stop lines around the place where the ego starts."""
    if not world or not (opendrive := world.opendrive):
        return

    def encode(step: Step) -> bytes:
        lines_m = _road_lines(opendrive, step.world_from_ego[:2, 3])
        return markers.encode_markers(
            step.stamp_ns, topics.MAP_FRAME, markers.line_markers(lines_m)
        )

    yield Output(topic, cdr.MARKERS, When.ONCE, encode, len(opendrive))


def _road_lines(opendrive: str, start_m: Array) -> dict[str, list[Array]]:
    # The commands that simulate nothing do not wait for these imports.
    from carla_sync.maps.opendrive import read_road_lines
    from carla_sync.simulation.builtin.roads import is_builtin_street
    from carla_sync.simulation.builtin.street_map import street_lines

    if is_builtin_street(opendrive):
        return street_lines(opendrive)
    try:
        return read_road_lines(opendrive, start_m, _MAP_REACH_M)
    except BadInputError as error:
        log.warning("%s The markers will show no lanes.", error)
        return {}
