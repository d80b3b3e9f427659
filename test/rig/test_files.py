import json

import pytest

from carla_sync.errors import BadInputError
from carla_sync.files.config import read_document
from carla_sync.geometry.handedness import CarlaPose
from carla_sync.rig.loading import load_rig, shipped_rigs
from support.data import public_data
from support.rigs import make_rig, sensor
from support.worlds import record, scene

CAMERA = "sensors:\n  - id: cam\n    type: sensor.camera.rgb\n"
LIDAR = "sensors:\n  - id: top\n    type: sensor.lidar.ray_cast\n"


@pytest.fixture
def load(tmp_path):
    def load_text(content, name="rig.yaml"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_rig(tmp_path / name)

    return load_text


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        (CAMERA + "    yaww: 3", ["line 4", "sensors[cam].yaww", "did you mean yaw?"]),
        (CAMERA + "    fov: 90", ["line 4", "under this sensor's attributes"]),
        (CAMERA + "duration: 5", ["line 4", "move it under scenario"]),
        (CAMERA + "    x: 1\n    x: 2", ["duplicate key 'x'", "lines 4 and 5"]),
        (CAMERA + "    x: 1,5", ["sensors[cam].x", "'1,5' is not a number"]),
        (CAMERA + "    z:", ["sensors[cam].z", "nothing is not a number"]),
        (CAMERA + "    x: .nan", ["not a number"]),
        (CAMERA + "    sweep: raw", ["only a LiDAR"]),
        (CAMERA + "    attributes: {fov: abc}", ["attributes.fov", "'abc' is not a number"]),
        (CAMERA + "    attributes: {fov: }", ["attributes.fov", "nothing is not a number"]),
        (CAMERA + "    attributes: {fov: 180}", ["from 0.1 to 170"]),
        (CAMERA + "    attributes: {image_size_x: 32.5}", ["not a whole number"]),
        (CAMERA + "    attributes: {shutter_speed: 0.0333}", ["1/s", '30 or "1/30"']),
        (CAMERA + "    attributes: {post_process: true}", ["enable_postprocess_effects"]),
        (CAMERA + "    attributes: {tick_interval: 0.1}", ["CARLA calls it sensor_tick"]),
        (CAMERA + "    attributes: {channels: 4}", ["belongs to sensor.lidar.ray_cast"]),
        (CAMERA + "    rate_hz: 30\nscenario: {tick_hz: 20}", ["line 5", "at least 30"]),
        (CAMERA + "    rate_hz: 5\n    attributes: {sensor_tick: 0.1}", ["contradicts"]),
        (CAMERA + "  - {id: cam, type: sensor.other.imu}", ["line 4", "duplicate id cam"]),
        (CAMERA + "  - {id: cam_optical, type: sensor.other.imu}", ["optical frame"]),
        (CAMERA + "sync: {reference: camm}", ["sync.reference", "did you mean cam?"]),
        (CAMERA + "scenario: {weather: Clearnoon}", ["did you mean ClearNoon?"]),
        (CAMERA + "scenario: {weather: {cloudiness: 101}}", ["cloudiness", "0 to 100"]),
        (CAMERA + "scenario: {duration: 0}", ["scenario.duration", "greater than 0"]),
        (CAMERA + "scenario: {spawn_point: -1}", ["scenario.spawn_point", "an index from 0"]),
        (CAMERA + "scenario: {spawn_point: {x: 1}}", ["scenario.spawn_point.y", "required"]),
        (CAMERA + "scenario: {spawn_point: {x: 1, y: 2, yaww: 3}}", ["did you mean yaw?"]),
        (CAMERA + "scenario: {route: [120, 4]}", ["scenario.route", "[x, y] pairs"]),
        (CAMERA + "scenario: {target_speed: 40 km/h}", ["not a number"]),
        (CAMERA + "scenario: {ego: my car}", ["scenario.ego", "ROS would reject"]),
        (CAMERA + "  - {id: hit, type: sensor.other.collision, rate_hz: 2}", ["every event"]),
        (CAMERA.replace("camera.rgb", "other.collision"), ["event sensors have no rate"]),
        (CAMERA + "    distortion: {coefficients: [-0.5]}", ["distortion", "fold the image"]),
        (CAMERA + "    distortion: {model: fisheye, coefficients: []}", ["'equidistant'"]),
        (CAMERA + "    distortion: {coefficients: [0, 0, 0, 0, 0, 1]}", ["at most 5"]),
        (CAMERA + "    distortion: {coeffs: [0.1]}", ["did you mean coefficients?"]),
        (LIDAR + "    distortion: {coefficients: [0.1]}", ["only a camera"]),
        (CAMERA + "    angle_noise_deg: 0.1", ["only sensor.lidar.ray_cast"]),
        (CAMERA + "    clock: {offset: 30}", ["clock.offset", "did you mean offset_ms?"]),
        (CAMERA + "    clock: {offset_ms: -900}\nscenario: {warmup_ticks: 3}", ["negative"]),
        (CAMERA + "  - {id: cam/image, type: sensor.other.imu}", ["a camera's topic"]),
        (CAMERA + "  - {id: imu//a, type: sensor.other.imu}", ["ROS would reject"]),
        (CAMERA + "labels: {14: 1}", ["not the name of a CARLA tag"]),
        (CAMERA + "\tx: 1", ["line 4", "spaces, not tabs"]),
        (LIDAR + "    attributes: {drop_prob: 0.1}", ["CARLA calls it dropoff_general_rate"]),
        (LIDAR + "    rate_hz: 4\n    attributes: {rotation_frequency: 10}", ["full turns"]),
        (LIDAR + "    attributes: {lower_fov: 20}", ["above upper_fov"]),
        (LIDAR + "    attributes: {points_per_second: 10}", ["at least 640"]),
        (LIDAR + "scenario: {duration: 0.05}", ["at least 0.1"]),
        (CAMERA.replace("rgb", "rbg"), ["line 3", "did you mean sensor.camera.rgb?"]),
        ("sensors:\n  - id: cam", ["sensors[cam].type", "required"]),
        ("sensors: []", ["at least 1"]),
        ("sensors:" + "\n- {id: a, type: sensor.other.imu}" * 65, ["the limit is 64 entries"]),
        ("", ["needs a sensors list"]),
    ],
)
def test_a_mistake_is_named_with_its_place_and_fix(load, text, parts):
    with pytest.raises(BadInputError) as error:
        load(text)
    assert [part for part in ["rig.yaml", *parts] if part not in str(error.value)] == []


@pytest.mark.parametrize("name", ["front-left", "1st", "a/1", "a__b", "../x", "é", "", "odometry"])
def test_names_that_ros_would_reject_or_that_clash(name):
    with pytest.raises(BadInputError, match=r"\.id: "):
        make_rig(sensor("imu", id=name))


@pytest.mark.parametrize("written", ["30", '"1/30"', "1/30", "30.0", '"30"', "3e1", "1 / 30"])
def test_shutter_speed(load, written):
    rig = load(CAMERA + f"    attributes: {{shutter_speed: {written}}}")
    assert rig.sensors[0].attributes["shutter_speed"] == 30


@pytest.mark.parametrize("name", ["rig.yaml", "rig.json"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_people_save_them(load, name, encoding):
    text = (
        '{"sensors": [{"id": "top", "type": "sensor.lidar.ray_cast", "z": "2.5",\r\n'
        '  "attributes": {"points_per_second": 1e6, "channels": 402.0, "range": " 80 "}}]}\r\n'
    )
    clean = (
        LIDAR + "    z: 2.5\n    attributes: {points_per_second: 1000000, channels: 402, range: 80}"
    )
    assert load(text.encode(encoding), name) == load(clean)


def test_yaml_scalars_mean_what_they_look_like(load):
    rig = load("sensors: [{id: no, type: sensor.other.imu, yaw: 010}]\nscenario: {id: 007}")
    assert (rig.sensors[0].id, rig.sensors[0].yaw, rig.scenario.id) == ("no", 10, "007")


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("#" * (2**20 + 1), "rig.yaml", "1 MiB"),
        ("[" * 5000 + "]" * 5000, "rig.yaml", "nested"),
        ("[" * 200_000, "rig.json", "nested"),
        ("sensors: &a [*a]", "rig.yaml", "nested"),
        (
            "a0: &a0 [x, x]\n"
            + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9)),
            "rig.yaml",
            "expands",
        ),
        (b"# caf\xe9\n" + CAMERA.encode(), "rig.yaml", "UTF-8"),
        ('{"sensors": [], "sensors": []}', "rig.json", "duplicate key"),
        # The limit is met before the parser gets to the unclosed end.
        ("a: [" + "0, " * 60_000, "rig.yaml", "50,000 values"),
    ],
    ids=range(8),
)
def test_limits_and_unreadable_files(load, content, name, message):
    with pytest.raises(BadInputError, match=message):
        load(content, name)


@pytest.mark.parametrize("name", ["rig.yaml", "rig.json"])
def test_both_formats_have_the_same_limits(tmp_path, name):
    def read(text):
        (tmp_path / name).write_text(text)
        return read_document(tmp_path / name).content

    assert read('{"a": [' * 8 + "1" + "]}" * 8)
    with pytest.raises(BadInputError, match="more than 16 levels"):
        read('{"a": [' * 8 + "[1]" + "]}" * 8)
    with pytest.raises(BadInputError, match="more than 50,000 values"):
        read(json.dumps({"a": [0] * 49_999}))


def test_the_sidecar_of_the_largest_rig_is_within_the_limits(tmp_path):
    tiny = {"image_size_x": 2, "image_size_y": 2}
    rig = make_rig(*(sensor("rgb", tiny, id=f"c{n:063}") for n in range(64)), duration=0.05)
    record(tmp_path, rig, scene())
    assert load_rig(tmp_path / "metadata.json") == rig


def test_a_stored_rig_remembers_which_of_a_cameras_defaults_were_given(load):
    stored = make_rig(sensor("rgb", {"gamma": 2.2}), sensor("lidar")).model_dump(mode="json")
    assert load(json.dumps(stored)).sensors[0].always_set == ["gamma"]
    del stored["sensors"][0]["always_set"]
    of_0_1_0 = json.dumps({"format_version": 1, "rig": stored})
    assert [s.always_set for s in load(of_0_1_0, "metadata.json").sensors] == [[], None]


def test_rates_default_from_the_reference_and_the_tick():
    rig = make_rig(sensor("rgb"), sensor("lidar"), sensor("imu", rate_hz=100), sensor("gnss"))
    assert (rig.sync.reference, rig.scenario.tick_hz) == ("lidar", 100)
    assert [s.rate_hz for s in rig.sensors] == [10, 10, 100, 100]


def test_sensor_tick_never_reaches_a_lidar_or_an_imu():
    rig = make_rig(sensor("lidar", {"sensor_tick": 0.2}), sensor("imu", {"sensor_tick": 0.0333}))
    assert [(s.rate_hz, s.attributes["sensor_tick"]) for s in rig.sensors] == [(5, 0), (30, 0)]


@pytest.mark.parametrize("name", shipped_rigs())
def test_a_resolved_rig_loads_as_itself(load, name):
    rig = load_rig(name)
    assert load(json.dumps(rig.model_dump(mode="json")), "again.json") == rig


def test_the_shipped_rigs():
    names = ["checkerboard", "default", "kitti", "legacy_bev", "nuscenes", "ros_bridge", "vlp16"]
    assert shipped_rigs() == names
    default = load_rig("default")
    assert [s.id for s in default.sensors] == [
        "rgb_front",
        "semantic_front",
        "lidar_top",
        "imu",
        "gnss",
    ]
    asked = {"channels": 128, "range": 150, "points_per_second": 10**6, "noise_stddev": 0.025}
    assert asked.items() <= default.sensor("lidar_top").attributes.items()
    rates = {s.id: s.rate_hz for s in load_rig("nuscenes").sensors}
    assert [rate for name, rate in rates.items() if name.startswith("CAM_")] == [12] * 6
    assert (rates["LIDAR_TOP"], sum(name.startswith("RADAR_") for name in rates)) == (20, 5)
    legacy = load_rig("legacy_bev").sensors[0]
    assert (legacy.mount, legacy.sweep, legacy.rate_hz) == (CarlaPose(z=2.5, yaw=-90), "tick", 20)


def test_ros_bridge_mounts_are_right_handed(load, caplog):
    spawn_point = {"x": 1, "y": 0.5, "z": 2, "roll": 3, "pitch": 20, "yaw": 45}
    sensors = [
        {"type": "sensor.camera.rgb", "id": "left", "spawn_point": spawn_point, "fov": "60"},
        {"type": "sensor.other.obstacle", "id": "bump"},
    ]
    ego = {"type": "vehicle.audi.tt", "id": "hero", "spawn_point": spawn_point, "sensors": sensors}
    rig = load(json.dumps({"objects": [ego]}), "objects.json")
    (camera,) = rig.sensors
    assert rig.scenario.spawn_point.pose == CarlaPose(1, -0.5, 2, yaw=-45)
    assert (camera.mount, camera.attributes["fov"]) == (CarlaPose(1, -0.5, 2, 3, -20, -45), 60)
    assert "bump (sensor.other.obstacle)" in caplog.text


def test_top_level_sensors_of_ros_bridge_are_fixed_in_the_world(load):
    place = {"x": 3000, "y": 12, "z": 5, "yaw": 30}
    pole = {"type": "sensor.lidar.ray_cast", "id": "pole", "spawn_point": place}
    roof = {"type": "sensor.lidar.ray_cast", "id": "roof", "frame_id": "/velodyne"}
    ego = {"type": "vehicle.audi.tt", "id": "hero", "sensors": [roof]}
    rig = load(json.dumps({"objects": [pole, ego]}), "objects.json")
    assert rig.sensor("pole").mount == CarlaPose(3000, -12, 5, yaw=-30)
    assert [(s.attach_to, s.frame_id) for s in rig.sensors] == [
        ("ego", "velodyne"),
        ("world", None),
    ]
    assert rig.sync.reference == "roof"
    assert load(json.dumps({"objects": [pole]}), "objects.json").sync.reference == "pole"
    with pytest.raises(BadInputError, match="needs a spawn_point with x, y and z"):
        load(json.dumps({"objects": [roof]}), "objects.json")


def test_the_stack_of_carlas_ros2_example_is_a_rig(load):
    place = {"x": -4, "y": 0.5, "z": 2, "roll": 3, "pitch": 20, "yaw": 60}
    camera = {
        "type": "sensor.camera.rgb",
        "id": "a",
        "spawn_point": place,
        "attributes": {"fov": 70},
    }
    rig = load(json.dumps({"type": "vehicle.audi.tt", "id": "hero", "sensors": [camera]}), "s.json")
    assert rig.sensor("a").mount == CarlaPose(-4, -0.5, 2, 3, -20, -60)
    assert (rig.sensor("a").attributes["fov"], rig.scenario.vehicle) == (70, "vehicle.audi.tt")


@pytest.mark.parametrize(
    ("sensors", "cause"),
    [
        ([sensor("imu", attach_to="world")], "cannot be fixed in the world"),
        ([sensor("rgb", attach_to="world", id="map")], "/carla/map is already in use"),
        ([sensor("rgb", attach_to="world", id="ego_vehicle/rgb")], "already in use"),
        ([sensor("rgb", x=1200)], "add attach_to: world"),
        ([sensor("rgb", frame_id="map")], "frame of the world"),
        ([sensor("rgb", frame_id="a b")], "not a frame name"),
        ([sensor("rgb", frame_id="a"), sensor("depth", frame_id="a", y=1)], "also a frame of"),
        ([sensor("rgb", frame_id="ego_vehicle/lidar"), sensor("lidar")], "also a frame of"),
    ],
)
def test_a_mount_or_frame_that_cannot_be_is_refused(sensors, cause):
    with pytest.raises(BadInputError, match=cause):
        make_rig(*sensors)


def test_a_leaderboard_list_keeps_its_mounts_and_gets_the_imposed_values(caplog):
    rig = load_rig(public_data("carla/leaderboard_frame1953/sensors.json"))
    mirror, lidar = rig.sensor("Camera_Left"), rig.sensor("LIDAR").attributes
    assert (mirror.y, mirror.yaw, mirror.attributes["image_size_x"]) == (-1, 210, 384)
    assert (lidar["channels"], lidar["range"], lidar["points_per_second"]) == (64, 85, 600000)
    assert rig.sensor("IMU").attributes["noise_accel_stddev_z"] == 0.015
    assert "SPEEDOMETER" in caplog.text


@pytest.mark.parametrize(
    ("name", "count", "skipped"),
    [
        ("objects_upstream", 12, "speedometer"),
        ("objects_upstream_test", 12, "speedometer"),
        ("objects_cbnu", 6, "livox_lidar"),
        ("objects_cbnu_first", 12, "hero1"),
        ("leaderboard_dummy_agent", 7, "OpenDRIVE"),
    ],
)
def test_other_peoples_rigs_load(name, count, skipped, caplog):
    assert len(load_rig(public_data(f"carla/rigs/{name}.json")).sensors) == count
    assert skipped in caplog.text


def test_overrides_reach_every_section_and_are_checked_like_the_file():
    rig = load_rig("default", ego="lead", threshold_ms="20", compression="none", seed=None)
    assert (rig.scenario.ego, rig.scenario.seed) == ("lead", 0)
    assert (rig.sync.threshold_ms, rig.sync.reference) == (20, "lidar_top")
    assert rig.recording.compression == "none"
    with pytest.raises(BadInputError, match=r"Bad split_duration_s: .* 0\.1"):
        load_rig("default", split_duration_s=0)


def test_the_ego_names_every_topic_and_frame_and_the_sidecar_repeats_the_run(tmp_path):
    keys = {"ego": "lead", "spawn_point": {"x": 1, "y": 34}, "route": [[1, 2]], "reload": False}
    rig = make_rig(sensor("rgb"), sensor("lidar"), sensor("imu"), duration=0.1, **keys)
    raw = record(tmp_path, rig, scene()).raw
    assert {"/carla/lead/rgb/image", "/carla/lead/odometry", "/carla/lead/objects"} <= raw.keys()
    assert not any("ego_vehicle" in topic for topic in raw)
    assert not any(b"ego_vehicle" in bytes(data) for each in raw.values() for data in each)
    assert load_rig(tmp_path / "metadata.json") == rig


def test_every_typing_error_is_reported_at_once(load):
    text = CAMERA + "    attributes: {fow: 80, image_size_x: wide}\n    yaww: 3\n"
    text += LIDAR.removeprefix("sensors:\n")
    text += "    attributes: {chanels: 4}\n    beam_errors: {range: 0.1}"
    with pytest.raises(BadInputError) as raised:
        load(text)
    lines = str(raised.value).splitlines()
    fixes = "mean fov?", "'wide' is not", "mean yaw?", "mean channels?", "mean range_m?"
    assert len(lines) == len(fixes)
    assert all(any(fix in line for line in lines) for fix in fixes)
