"""A recording's markers, against its other topics."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import yaml

from carla_sync.geometry.handedness import CarlaPose
from carla_sync.rig.loading import load_rig
from carla_sync.simulation.builtin.simulator import BuiltinSimulator
from carla_sync.simulation.planning import plan_topics
from support.recordings import matrix, stamp, triple
from support.rigs import make_rig, sensor
from support.towns import fork
from support.worlds import car, record, scene, straight

MARKERS, STATIC = "/carla/markers", "/carla/markers/static"
FEW_RAYS = {"points_per_second": 3200}


def named(array, namespace):
    return [marker for marker in array.markers if marker.ns == namespace]


@pytest.fixture(scope="module")
def street(tmp_path_factory):
    rig = make_rig(sensor("lidar", FEW_RAYS), duration=0.5)
    return record(tmp_path_factory.mktemp("street"), rig)


def test_each_box_has_a_cube_and_its_class_above_it(street):
    for objects, array in zip(street["objects"], street[MARKERS], strict=True):
        assert {(stamp(m), m.header.frame_id) for m in array.markers} == {(stamp(objects), "map")}
        by_name = {(marker.ns, marker.id): marker for marker in array.markers}
        assert len(by_name) == len(array.markers)  # rviz2 reports two of one name as an error
        assert len(named(array, "labels")) == len(objects.detections) > 10
        for found in objects.detections:
            name, box = found.results[0].hypothesis.class_id, found.bbox
            cube, label = by_name[name, int(found.id)], by_name["labels", int(found.id)]
            assert (cube.type, cube.pose, cube.scale) == (cube.CUBE, box.center, box.size)
            assert (label.type, label.text) == (label.TEXT_VIEW_FACING, name)
            assert label.pose.position.z > box.center.position.z + box.size.z / 2
    street.assert_accounted_for()


def test_the_ego_is_its_box_at_its_pose(street):
    box = street.sidecar["ego_box"]
    for array in street[MARKERS]:
        (ego,) = named(array, "ego")
        expected = street.map_from("ego_vehicle", stamp(ego))
        expected[:, 3] = expected @ [*box["centre_m"], 1]
        assert matrix(ego.pose.position, ego.pose.orientation) == pytest.approx(expected, abs=1e-4)
        assert triple(ego.scale) == pytest.approx(box["size_m"])


def test_each_head_of_a_traffic_light_has_a_cube(street):
    for lights, array in zip(street["/carla/traffic_lights"], street[MARKERS], strict=True):
        cubes = [(cube.pose, cube.scale) for cube in named(array, "traffic_lights")]
        assert cubes == [(head.bbox.center, head.bbox.size) for head in lights.detections] != []


def test_the_street_has_lanes_and_crossings(street):
    (array,) = street[STATIC]
    assert [marker.ns for marker in array.markers] == ["", "lanes", "crossings", "stop_lines"]
    head_m = triple(street["/carla/traffic_lights"][0].detections[0].bbox.center.position)
    for marker in array.markers[1:]:
        assert min(np.linalg.norm((triple(p) - head_m)[:2]) for p in marker.points) < 15
    assert street.log_times[STATIC] == street.log_times["/tf_static"]


def test_a_car_that_has_left_is_deleted(tmp_path):
    leaving = scene(car(5, lambda t: CarlaPose(20 if t < 0.25 else 500)))
    arrays = record(tmp_path, make_rig(sensor("lidar", FEW_RAYS), duration=0.4), leaving)[MARKERS]
    assert [len(named(array, "car")) for array in arrays] == [1, 1, 0, 0]
    assert all(array.markers[0].action == array.markers[0].DELETEALL for array in arrays)


@pytest.mark.parametrize(
    ("kind", "boxes", "count"), [("lidar", "none", 2), ("gnss", "all", 4)], ids=["off", "blind"]
)
def test_a_run_with_no_boxes_still_shows_the_ego(tmp_path, kind, boxes, count):
    rig = make_rig(sensor(kind), duration=0.2, recording={"boxes": boxes})
    arrays = record(tmp_path, rig, scene(car(5, straight(0, 20))))[MARKERS]
    assert [[marker.ns for marker in array.markers] for array in arrays] == [["", "ego"]] * count


@pytest.mark.parametrize(
    ("text", "layers"),
    [(fork(), ["lanes", "crossings", "stop_lines"]), (fork(y=5000), []), ("<Open", [])],
    ids=["near", "far", "broken"],
)
def test_the_static_markers_follow_the_map_and_never_fail_a_run(tmp_path, caplog, text, layers):
    class Town(BuiltinSimulator):
        def start(self, *arguments):
            return replace(super().start(*arguments), opendrive=text)

    recorded = record(tmp_path, make_rig(sensor("gnss"), duration=0.1), Town())
    assert recorded.sidecar["status"] == "complete"
    assert [marker.ns for marker in recorded[STATIC][0].markers[1:]] == layers
    assert ("no lanes" in caplog.text) == (text == "<Open")


def test_the_shipped_rviz_file_reads_only_topics_of_the_default_rig():
    config = yaml.safe_load((Path(__file__).parents[2] / "config/recording.rviz").read_text())
    displays = config["Visualization Manager"]["Displays"]
    shown = {one["Topic"]["Value"]: one["Topic"] for one in displays if "Topic" in one}
    assert shown.pop(STATIC)["Durability Policy"] == "Transient Local"
    assert MARKERS in shown.keys() <= {topic.name for topic in plan_topics(load_rig("default"))}
