"""The ros_bridge interface, against the standard one and the layouts in ros-bridge's source."""

import json
import math
import threading

import numpy as np
import pytest

from carla_sync.api import open_dataset
from carla_sync.errors import BadInputError
from carla_sync.geometry.handedness import CarlaPose
from carla_sync.rig.loading import load_rig
from carla_sync.simulation.builtin.world import standing
from carla_sync.simulation.planning import plan_topics
from support.processes import run_command
from support.recordings import P, cloud, image, matrix, triple, xyz
from support.rigs import EVENT_KINDS, KINDS, sensor, write_rig
from support.ros_bridge import assert_upstream_decodes, stock_objects
from support.worlds import car, record, scene, wall

FLOAT32, UINT32 = 7, 6
XYZ = [("x", 0, FLOAT32), ("y", 4, FLOAT32), ("z", 8, FLOAT32)]
TICKS = 6


def accelerating(time_s):
    """At 4 m/s and 2 m/s², towards CARLA's +y, which is ROS's -y."""
    return CarlaPose(0, 4 * time_s + time_s**2, yaw=90)


def turning(time_s):
    """To the right at 30 degrees a second."""
    return CarlaPose(-4, 12, yaw=30 * time_s)


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """The ego runs into a car on its fourth tick."""
    folder = tmp_path_factory.mktemp("both")
    sensors = [sensor(kind) for kind in KINDS | EVENT_KINDS]
    rig = write_rig(folder / "rig.yaml", *sensors, duration=TICKS / 20)
    bodies = car(7, turning), car(8, standing(CarlaPose(1.5, 5, yaw=90))), wall(-30, y=20)
    return [
        record(folder / name, load_rig(rig, interface=name), scene(*bodies, ego=accelerating))
        for name in ("standard", "ros_bridge")
    ]


def layout(message):
    return message.point_step, [(f.name, f.offset, f.datatype) for f in message.fields]


def test_nothing_is_lost_and_every_tick_has_its_topics(both):
    _, bag = both
    bag.assert_accounted_for()
    assert (bag.sidecar["status"], bag.sidecar["rig"]["interface"]) == ("complete", "ros_bridge")
    of_ego = ("odometry", "speedometer", "objects", "vehicle_status")
    of_world = ("objects", "markers", "actor_list", "status", "traffic_lights/status")
    for topic in (*(f"{P}/{name}" for name in of_ego), *(f"/carla/{name}" for name in of_world)):
        assert bag.log_times[topic] == bag.log_times["/tf"], topic
    once = (
        "world_info",
        "map",
        "markers/static",
        "traffic_lights/info",
        "ego_vehicle/vehicle_info",
    )
    assert [len(bag[f"/carla/{name}"]) for name in once] == [1] * 5
    assert bag.table() == both[0].table()


def test_the_traffic_lights_are_those_of_the_standard_interface(tmp_path):
    keys = {"autopilot": False, "traffic_density": 0, "walkers": 0, "duration": 0.1}
    keys["spawn_point"] = {"x": -33.75, "y": -7, "yaw": 90}
    rig, lights = write_rig(tmp_path / "rig.yaml", sensor("lidar"), **keys), []
    for name in ("standard", "ros_bridge"):
        with open_dataset(record(tmp_path / name, load_rig(rig, interface=name)).folder) as dataset:
            lights.append(dataset[0].traffic_lights())
    assert lights[1].stop_line_m == pytest.approx(6)
    assert lights[1].states == lights[0].states == ["green"] * 4
    np.testing.assert_array_equal(lights[1].world_from_box, lights[0].world_from_box)


def test_images_have_four_channels_and_classes_their_colours(both):
    standard, bag = both
    colour, classes = (bag[f"{name}/image"][0] for name in ("rgb", "semantic"))
    assert (colour.encoding, classes.encoding) == ("bgra8", "bgra8")
    np.testing.assert_array_equal(image(colour)[..., :3], image(standard["rgb/image"][0]))
    assert (image(colour)[..., 3] == 255).all()
    ids = image(standard["semantic/image"][0])
    for class_id, bgra in {10: [180, 130, 70, 255], 13: [142, 0, 0, 255]}.items():
        assert np.unique(image(classes)[ids == class_id], axis=0).tolist() == [bgra]
    assert (image(bag["depth/image"][0]) == image(standard["depth/image"][0])).all()


def test_a_cameras_own_frame_is_optical(both):
    standard, bag = both
    for topic in ("rgb/image", "rgb/camera_info", "rgb/boxes"):
        assert bag[topic][0].header.frame_id == "ego_vehicle/rgb"
    optical = standard.ego_from("ego_vehicle/rgb_optical")
    np.testing.assert_allclose(bag.ego_from("ego_vehicle/rgb"), optical, atol=1e-12)
    assert not any("optical" in link.child_frame_id for link in bag["/tf_static"][0].transforms)


def test_clouds_have_ros_bridges_layouts_and_the_same_points(both):
    standard, bag = both
    assert layout(bag["lidar"][0]) == (16, [*XYZ, ("intensity", 12, FLOAT32)])
    labels = [("CosAngle", 12, FLOAT32), ("ObjIdx", 16, UINT32), ("ObjTag", 20, UINT32)]
    assert layout(bag["semantic_lidar"][0]) == (24, XYZ + labels)
    polar = {"Range": 12, "Velocity": 16, "AzimuthAngle": 20, "ElevationAngle": 28}
    assert layout(bag["radar"][0]) == (32, XYZ + [(*field, FLOAT32) for field in polar.items()])
    for name in ("lidar", "semantic_lidar", "radar"):
        np.testing.assert_array_equal(xyz(cloud(bag[name][0])), xyz(cloud(standard[name][0])))
    points = cloud(bag["semantic_lidar"][0])
    assert set(points["ObjTag"][points["ObjIdx"] == 7]) == {14}
    returns = cloud(bag["radar"][0])
    assert len(returns)
    to_the_right_rad = np.arctan2(-returns["y"], returns["x"])
    np.testing.assert_allclose(returns["AzimuthAngle"], to_the_right_rad, atol=1e-5)
    np.testing.assert_array_equal(returns["Velocity"], cloud(standard["radar"][0])["velocity"])


def test_a_lidar_keeps_the_further_fields_that_its_rig_asks_for(tmp_path):
    lidar = sensor("lidar", sweep="raw", point_labels=True)
    rig = load_rig(write_rig(tmp_path / "rig.yaml", lidar, duration=0.1), interface="ros_bridge")
    (message,) = record(tmp_path / "bag", rig, scene(wall(10)))["lidar"]
    assert cloud(message).dtype.names[3:] == ("intensity", "object_id", "class_id", "time")


def test_the_vehicles_state(both):
    _, bag = both
    status, speed_m_s = bag["vehicle_status"][-1], 4 + 2 * TICKS / 20
    assert status.header.frame_id == "map"
    assert (status.velocity, bag["speedometer"][-1].data) == pytest.approx((speed_m_s,) * 2)
    assert triple(status.acceleration.linear) == pytest.approx([0, -2, 0], abs=1e-6)
    assert (status.orientation.z, status.orientation.w) == pytest.approx((-(0.5**0.5), 0.5**0.5))
    (info,) = bag["vehicle_info"]
    assert [round(math.degrees(wheel.max_steer_angle)) for wheel in info.wheels] == [70, 70, 0, 0]
    assert triple(info.wheels[0].position) == pytest.approx([1.4, 0.8, 0.35])
    states = [(m.frame, m.synchronous_mode_running) for m in bag["/carla/status"]]
    assert states == [(21 + tick, True) for tick in range(TICKS)]
    assert bag["/carla/status"][0].fixed_delta_seconds == pytest.approx(0.05)


def test_an_object_has_the_actors_origin_and_its_marker_the_boxs_centre(both):
    _, bag = both
    assert [one.id for one in bag["/carla/objects"][-1].objects] == [1, 7, 8]
    assert [one.id for one in bag["/carla/actor_list"][-1].actors] == [1, 7, 8]
    other, _ = bag["objects"][-1].objects
    assert triple(other.pose.position) == pytest.approx([-4, -12, 0])
    assert matrix(other.pose.position, other.pose.orientation)[1, 0] == pytest.approx(
        -math.sin(math.radians(30 * TICKS / 20))
    )
    assert triple(other.twist.angular) == pytest.approx([0, 0, -math.radians(30)])
    assert other.shape.dimensions == pytest.approx([4, 2, 1.5], abs=0.07)
    assert (other.shape.type, other.classification, other.classification_age) == (1, 6, TICKS)
    ego, cube, _ = bag["/carla/markers"][-1].markers
    assert (cube.id, cube.type, cube.color.r, ego.color.g) == (7, 1, 1, 1)
    assert triple(cube.pose.position) == pytest.approx([-4, -12, 0.75])
    (scenery,) = bag["/carla/markers/static"][0].markers
    assert (scenery.ns, triple(scenery.scale).tolist()) == ("Walls", [1, 120, 20])
    assert triple(scenery.pose.position) == pytest.approx([-29.5, -20, 10])


def test_a_collisions_impulse_stays_in_carlas_world_axes(both):
    (hit,) = both[1]["collision"]
    assert hit.other_actor_id == 8
    assert hit.normal_impulse.y < -1000


def test_upstreams_own_definitions_read_every_message(both):
    assert len(assert_upstream_decodes(both[1].folder)) >= 9


@pytest.mark.slow
def test_kitti_labels_are_the_same_in_both_interfaces(tmp_path):
    rig = write_rig(tmp_path / "rig.yaml", sensor("rgb"), sensor("lidar"), duration=0.2)
    labels = []
    for name in ("standard", "ros_bridge"):
        bag, out = tmp_path / name, tmp_path / f"{name}_kitti"
        run_command("collect", rig, "--simulator", "builtin", "--interface", name, "-o", bag)
        run_command("export", bag, "--format", "kitti", "-o", out)
        labels.append([path.read_text() for path in sorted(out.rglob("label_2/*.txt"))])
    assert labels[0] == labels[1]
    assert "Car" in labels[0][0]


def objects_json(folder, *on_vehicle, in_world=()):
    vehicle = {"type": "vehicle.audi.tt", "id": "hero", "sensors": on_vehicle}
    (folder / "objects.json").write_text(json.dumps({"objects": [*in_world, vehicle]}))
    return folder / "objects.json"


def pseudo(kind, name):
    return {"type": f"sensor.pseudo.{kind}", "id": name}


def test_topics_take_the_ids_of_objects_json_even_with_no_real_sensor(tmp_path, caplog):
    on_vehicle = pseudo("odom", "odom"), pseudo("speedometer", "speed")
    path = objects_json(tmp_path, *on_vehicle, in_world=[pseudo("objects", "everyone")])
    names = {topic.name for topic in plan_topics(load_rig(path, interface="ros_bridge"))}
    of_ego = {f"/carla/hero/{name}" for name in ("odom", "speed", "vehicle_status", "gnss")}
    assert names == {"/tf", "/tf_static", "/carla/status", "/carla/everyone", *of_ego}
    assert not caplog.messages


def test_ids_that_clash_and_parents_that_make_no_sense_are_refused(tmp_path):
    path = objects_json(tmp_path, {"type": KINDS["imu"], "id": "a"}, pseudo("odom", "a"))
    with pytest.raises(BadInputError, match="would publish /carla/hero/a"):
        plan_topics(load_rig(path, interface="ros_bridge"))
    path = objects_json(tmp_path, pseudo("tf", "tf"), in_world=[pseudo("odom", "odometry")])
    with pytest.raises(BadInputError, match="odometry cannot be on 'world'; use ego"):
        load_rig(path, interface="ros_bridge")
    with pytest.raises(BadInputError, match="standard or ros_bridge"):
        load_rig("default", interface="autoware")


def test_a_long_tick_slows_a_lidars_turn_and_is_no_error():
    lidar = load_rig("ros_bridge", tick_hz=10).sensor("lidar")
    assert (lidar.rate_hz, lidar.attributes["rotation_frequency"]) == (10, 10)


def test_the_shipped_rig_is_ros_bridges_own_objects_json(caplog):
    stock = load_rig(stock_objects(), interface="ros_bridge")
    assert stock.model_dump() == load_rig("ros_bridge", id="objects").model_dump()
    assert len(stock.sensors) + len(stock.pseudo_sensors) == 23
    assert not caplog.messages


def test_a_run_with_no_end_is_complete_when_it_is_stopped(tmp_path):
    path = write_rig(tmp_path / "rig.yaml", sensor("gnss"), duration=0.1, until_stopped=True)
    stop = threading.Event()
    bag = record(
        tmp_path / "bag",
        load_rig(path),
        scene(),
        stop=stop,
        on_tick=lambda s: s < 0.3 or stop.set(),
    )
    bag.assert_accounted_for()
    assert (bag.sidecar["status"], bag.sidecar["topics"]["/tf"]["expected"]) == ("complete", 6)
    assert not load_rig(path, duration=1).scenario.until_stopped
