import numpy as np
import pytest

from carla_sync.geometry.handedness import CarlaPose
from carla_sync.simulation.builtin.world import standing
from support.recordings import cloud, figure, image, inside_box, stamp, triple
from support.rigs import make_rig, sensor
from support.worlds import car, record, scene, straight, wall

VGA = {"image_size_x": 640, "image_size_y": 480, "fov": 90}
DENSE = {"channels": 48, "points_per_second": 300_000}


@pytest.fixture(scope="module")
def street(tmp_path_factory):
    rig = make_rig(
        sensor("semantic_lidar", DENSE, yaw=-90, rate_hz=1)
        | {"attributes": DENSE | {"range": 80, "rotation_frequency": 10}},
        *(sensor(kind, VGA) for kind in ("rgb", "instance", "semantic")),
        duration=6,
        traffic_density=1,
        walkers=30,
    )
    return record(tmp_path_factory.mktemp("street"), rig)


def test_semantic_lidar_points_lie_in_their_objects_box(street):
    moving = 0
    for message in street["semantic_lidar"]:
        points, in_map = cloud(message), street.cloud_in_map(message)
        boxes = {int(d.id): d for d in street.at("objects", stamp(message)).detections}
        assert set(points["object_id"][np.isin(points["class_id"], range(11, 19))]) <= boxes.keys()
        for object_id in set(points["object_id"]) - {0}:
            own, box = points["object_id"] == object_id, boxes[object_id]
            assert inside_box(box, in_map[own], slack_m=0.001).all()
            names = {street.sidecar["labels"][str(i)] for i in points["class_id"][own]}
            name = box.results[0].hypothesis.class_id
            assert names <= ({name, "rider"} if name.endswith("cycle") else {name})
            moving += np.linalg.norm(figure(box, "velocity")) > 5
    assert moving > 10


def test_point_counts_equal_brute_force(street):
    message = street["semantic_lidar"][-1]
    in_map = street.cloud_in_map(message)
    for box in street.at("objects", stamp(message)).detections:
        fewest, most = (inside_box(box, in_map, slack).sum() for slack in (-2e-4, 2e-4))
        assert fewest <= figure(box, "lidar_points")[0] <= most


def test_2d_boxes_bound_the_instance_image(street):
    checked = 0
    for boxes, instances in zip(street["rgb/boxes"], street["instance/image"], strict=True):
        ids = image(instances)
        listed = {int(d.id): d.bbox for d in boxes.detections}
        shown, areas = np.unique(ids[(ids > 0) & (ids < 2**24)], return_counts=True)
        assert set(shown[areas > 10]) <= listed.keys() <= set(shown)
        for object_id in shown[areas > 10]:
            rows, columns = np.nonzero(ids == object_id)
            box = listed[object_id]
            assert box.center.position.x == pytest.approx(
                (columns.min() + columns.max()) / 2, abs=1
            )
            assert box.center.position.y == pytest.approx((rows.min() + rows.max()) / 2, abs=2)
            assert (box.size_x, box.size_y) == pytest.approx(
                (np.ptp(columns) + 1, np.ptp(rows) + 1), abs=4
            )
            checked += 1
    assert checked > 20


def test_ids_are_unique_and_last_the_whole_run(street):
    lists = [sorted(d.id for d in message.detections) for message in street["objects"]]
    assert lists == [sorted(set(lists[0]))] * 6
    assert min(triple(d.bbox.size).min() for d in street["objects"][0].detections) > 0.2


def test_a_hidden_car_has_no_2d_box_and_a_half_hidden_one_says_so(tmp_path):
    world = scene(
        wall(10, half_width=10, y=10),  # covers everything to the right of straight ahead
        car(2, standing(CarlaPose(22, 8))),
        car(3, standing(CarlaPose(22, 0))),
        car(4, straight(5, x=15, y=-6)),
    )
    rig = make_rig(sensor("rgb", VGA, x=0, z=1), sensor("lidar", DENSE, z=1), duration=0.1)
    recorded = record(tmp_path, rig, world)
    seen = {d.id: figure(d, "visibility")[0] for d in recorded["rgb/boxes"][0].detections}
    assert seen == pytest.approx({"3": 0.5, "4": 1}, abs=0.04)
    hidden, _, moving = recorded["objects"][0].detections
    assert figure(hidden, "lidar_points")[0] == 0 < figure(moving, "lidar_points")[0]
    assert triple(moving.bbox.center.position) == pytest.approx((15.5, 6, 0.75))
    assert triple(moving.bbox.size) == pytest.approx((4, 2, 1.5), abs=0.07)
    assert figure(moving, "velocity") == pytest.approx((5, 0, 0))


def test_every_image_and_sweep_has_boxes_of_its_own_tick(tmp_path):
    recorded = record(tmp_path, make_rig(sensor("lidar"), sensor("depth", rate_hz=12)))
    assert recorded.stamps("objects") == sorted(
        {*recorded.stamps("lidar"), *recorded.stamps("depth/image")}
    )
    recorded.assert_accounted_for()
