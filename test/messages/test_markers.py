"""The hand-packed markers, against rosbags' reader and writer of ROS's own definition."""

import numpy as np
import pytest
from rosbags.typesys import Stores, get_typestore

from carla_sync.messages import cdr
from carla_sync.messages.boxes import LightHead
from carla_sync.messages.markers import Marker, encode_markers, light_markers, line_markers
from carla_sync.messages.motion import Placement
from support.recordings import stamp, triple

TYPE = "visualization_msgs/msg/MarkerArray"
ROS = get_typestore(Stores.ROS2_JAZZY)


def drawn(markers):
    return ROS.deserialize_cdr(encode_markers(0, "map", markers), TYPE).markers[1:]


def rgb(marker):
    return marker.color.r, marker.color.g, marker.color.b


@pytest.mark.parametrize("seed", range(20))
def test_any_markers_are_the_bytes_that_rosbags_writes(seed):
    rng = np.random.default_rng(seed)

    def word():
        return "".join(rng.choice(list("aß猫"), rng.integers(9)))

    markers = [
        Marker(
            word(),
            int(rng.integers(2**31)),
            int(rng.integers(12)),
            Placement(rng.normal(size=3), rng.normal(size=4)),
            rng.random(3),
            tuple(rng.integers(256, size=3)),
            rng.random(),
            word(),
            rng.normal(size=(rng.integers(4), 3)),
        )
        for _ in range(seed % 6)
    ]
    stamp_ns, frame_id = int(rng.integers(2**60)), word()
    data = encode_markers(stamp_ns, frame_id, markers)
    message = ROS.deserialize_cdr(data, TYPE)
    assert data == bytes(ROS.serialize_cdr(message, TYPE)) + bytes(3)  # DDS pads to whole words
    assert cdr.peek_stamp_ns(data, TYPE) == stamp_ns
    first, *others = message.markers
    assert (first.action, first.ns) == (first.DELETEALL, "")
    for given, found in zip(markers, others, strict=True):
        assert (stamp(found), found.header.frame_id) == (stamp_ns, frame_id)
        assert (found.ns, found.id, found.type, found.text) == (*given[:3], given.text)
        assert (found.action, found.lifetime.sec, found.lifetime.nanosec) == (found.ADD, 0, 0)
        turn = found.pose.orientation
        assert [*triple(found.pose.position)] == [*given.pose.xyz]
        assert [*triple(turn), turn.w] == [*given.pose.xyzw]
        assert [*triple(found.scale)] == [*given.scale_m]
        assert [*rgb(found), found.color.a] == pytest.approx(
            [*np.divide(given.colour, 255), given.alpha]
        )
        assert [triple(point).tolist() for point in found.points] == given.points_m.tolist()


def test_lines_become_pairs_of_points_and_an_empty_layer_has_no_marker():
    points = np.arange(15.0).reshape(5, 3)
    (lanes,) = drawn(line_markers({"lanes": [points[:3], points[3:]], "crossings": []}))
    assert (lanes.ns, lanes.type) == ("lanes", lanes.LINE_LIST)
    assert [point.x for point in lanes.points] == [0, 3, 3, 6, 9, 12]


def test_each_head_has_the_colour_of_its_state():
    heads = [
        LightHead(7, 0, state, Placement((1, 2, 3)), (0.3, 0.3, 1))
        for state in ("red", "yellow", "green", "off")
    ]
    found = drawn(light_markers(heads))
    assert [np.round(rgb(m)).tolist() for m in found] == [[1, 0, 0], [1, 1, 0], [0, 1, 0], [0] * 3]
    assert len({marker.id for marker in found}) == 4
