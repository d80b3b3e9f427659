"""One rig with every kind of sensor, recorded from each release."""

import math
from dataclasses import replace

import numpy as np
import pytest

from carla_sync.geometry.handedness import CarlaPose
from carla_sync.simulation.builtin.world import Body, standing
from simulation.carla.runs import WARM_UP, Run, ros_position
from simulation.carla.server import PROFILES, Server, actors, blueprints
from simulation.carla.server.town import street
from support.recordings import P, cloud, image, inside_box, stamp, triple
from support.rigs import KINDS, sensor

CAMERAS = ("rgb", "depth", "semantic", "instance")
ROAD, BUILDING, SKY, CAR = 0, 2, 10, 13
OTHERS = [release for release in PROFILES if release != "0.9.16"]


@pytest.fixture(scope="module")
def runs(client, tmp_path_factory):
    """Attributes that the rig leaves out must not fall to the release's own defaults."""
    given = {"lidar": {"id": "lidar", "type": KINDS["lidar"], "z": 2.4, "yaw": -90}}
    sensors = [given.get(kind) or sensor(kind) for kind in KINDS]
    folder, found = tmp_path_factory.mktemp("releases"), {}
    town, keys = street(), {"duration": 0.8, "spawn_point": 0}
    in_view = Body(actors.CAR, standing(CarlaPose(12, 30.25)))
    town = replace(town, parked=[*town.parked, in_view])
    for number, (release, profile) in enumerate(PROFILES.items()):
        with Server(profile, scene=town) as server:
            found[release] = Run(client, server, folder / str(number), *sensors, **keys)
    return found


@pytest.fixture(params=PROFILES)
def run(request, runs):
    return runs[request.param]


def test_every_topic_holds_exactly_duration_times_rate(run):
    bag = run.complete()
    at_10_hz = [f"{camera}/{part}" for camera in CAMERAS for part in ("image", "camera_info")]
    at_10_hz += ["rgb/boxes", "lidar", "semantic_lidar", "radar", "objects"]
    at_20_hz = ["imu", "gnss", "odometry", "vehicle_status"]
    expected = {f"{P}/{name}": 8 for name in at_10_hz} | {f"{P}/{name}": 16 for name in at_20_hz}
    others = {"/tf": 16, "/tf_static": 1, "/carla/map": 1, "/sync/frames": 8}
    others |= {"/carla/markers": 8, "/carla/markers/static": 1, "/carla/traffic_lights": 8}
    assert bag.listed == expected | others
    assert bag.sidecar["sync"]["frames"] == 8
    assert bag.sidecar["simulator"] == "carla"
    assert bag.sidecar["carla_version"] == run.server.episode.profile.version


def test_stamps_are_the_servers_time_without_its_float32_drift(run):
    stamps = run.bag.stamps("imu")
    assert [run.tick_of(ns) for ns in stamps] == list(range(WARM_UP + 1, WARM_UP + 17))
    assert set(np.diff(stamps)) == {50_000_000}
    assert run.bag.stamps("lidar") == run.bag.stamps("rgb/image") == stamps[1::2]


def test_odometry_and_status_are_those_of_the_messages_own_frame(run):
    (ego,) = run.spawned("vehicle.")
    for odometry in run.bag["odometry"]:
        place = triple(odometry.pose.pose.position)
        assert place == pytest.approx(ros_position(ego, stamp(odometry)), abs=1e-4)
    values = {pair.key: pair.value for pair in run.bag["vehicle_status"][-1].status[0].values}
    assert (float(values["throttle"]), int(values["gear"])) == (0.5, 1)
    assert float(values["speed"]) > 0.1


def test_the_lidar_gives_full_turns_that_land_on_the_depth_image(run):
    for message in run.bag["lidar"]:
        points = cloud(message)
        sectors, _ = np.histogram(np.arctan2(points["y"], points["x"]), 12, (-np.pi, np.pi))
        assert sectors.min() > 0
    errors = run.bag.depth_errors(run.bag["semantic_lidar"][-1], "depth")
    assert len(errors) > 500
    assert np.median(abs(errors)) < 0.1  # a pixel of this small image spans decimetres of road


def test_gnss_follows_the_map_track(run):
    for fix in run.bag["gnss"]:
        north_m = math.radians(fix.latitude - 49) * 6378137
        east_m = math.radians(fix.longitude - 8) * 6378137 * math.cos(math.radians(49))
        truth = ros_position(run.spawned("vehicle.")[0], stamp(fix))
        assert (east_m, north_m) == pytest.approx(truth[:2], abs=0.01)


def test_semantic_lidar_points_of_an_object_lie_in_its_box(run):
    message = run.bag["semantic_lidar"][-1]
    points, in_map = cloud(message), run.bag.cloud_in_map(message)
    boxes = {int(box.id): box for box in run.bag.at("objects", stamp(message)).detections}
    on_cars = (points["class_id"] == CAR) & (points["object_id"] != run.spawned("vehicle.")[0].id)
    assert on_cars.sum() > 20
    for object_id in set(points["object_id"][on_cars].tolist()):
        assert inside_box(boxes[object_id], in_map[points["object_id"] == object_id], 0.01).all()


@pytest.mark.parametrize("release", OTHERS)
def test_the_server_is_given_the_same_attributes_on_every_release(runs, release):
    """But for an RGB camera's look, which Unreal 5 has on another scale."""
    usual_defaults = blueprints.defaults(PROFILES["0.9.16"])
    own = set()
    if PROFILES[release].ue5:
        own = usual_defaults["sensor.camera.rgb"].keys() - usual_defaults["sensor.camera.depth"]

    def shared(attributes):
        return {name: value for name, value in attributes.items() if name not in own}

    pairs = zip(runs["0.9.16"].spawned("sensor."), runs[release].spawned("sensor."), strict=True)
    for usual, other in pairs:
        assert shared(usual.attributes).items() <= other.attributes.items()
    (lidar, _) = runs[release].spawned("sensor.lidar.")
    wanted = {"channels": 32, "range": 10, "rotation_frequency": 10, "points_per_second": 56000}
    assert wanted.items() | {("dropoff_general_rate", 0)} <= lidar.attributes.items()
    for name, entry in runs["0.9.16"].bag.sidecar["sensors"].items():
        theirs = runs[release].bag.sidecar["sensors"][name]["attributes"]
        assert shared(entry["attributes"]) == shared(theirs)


@pytest.mark.parametrize("release", OTHERS)
def test_class_ids_are_the_same_on_every_release(runs, release):
    usual, other = (runs[name].bag for name in ("0.9.16", release))
    classes = image(usual["semantic/image"][-1])
    assert {ROAD, BUILDING, SKY, CAR} <= set(np.unique(classes))
    assert (classes[-1, 80], classes[0, 80]) in ((ROAD, SKY), (ROAD, BUILDING))
    assert np.mean(classes == image(other["semantic/image"][-1])) > 0.999
    usual_ids, other_ids = (cloud(bag["semantic_lidar"][-1])["class_id"] for bag in (usual, other))
    assert np.bincount(other_ids) == pytest.approx(np.bincount(usual_ids), rel=0.02, abs=5)
