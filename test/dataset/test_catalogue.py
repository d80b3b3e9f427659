import json

import cv2
import numpy as np
import pytest

from carla_sync.bags.bag import Bag
from carla_sync.dataset.catalogue import (
    Catalogue,
    Role,
    Stream,
    cloud_role,
    default_reference,
    find_stream,
    image_role,
    one_stream,
    stream_of_type,
)
from carla_sync.dataset.roles import examined
from carla_sync.dataset.sources.opening import open_frames
from carla_sync.errors import BadInputError
from carla_sync.messages import cdr
from carla_sync.messages.kinds import Kind
from support.data import public_data
from support.foreign_bags import T0, Unpacked, messages, republished, ring
from support.rigs import make_rig, sensor
from support.worlds import record

# Ids that give nothing away, with the simulated sensor and its role.
SENSORS = {
    "a": ("rgb", Role.COLOUR),
    "b": ("depth", Role.DEPTH),
    "c": ("semantic", Role.LABELS),
    "d": ("instance", Role.INSTANCES),
    "e": ("lidar", Role.LIDAR),
    "f": ("radar", Role.RADAR),
    "g": ("imu", Role.IMU),
    "h": ("gnss", Role.GNSS),
}
PHOTO = np.random.default_rng(0).integers(0, 256, (40, 60, 3), np.uint8)
REGIONS = np.kron(np.array([[10, 10, 2], [0, 13, 1]], "u1"), np.ones((20, 20), "u1"))


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    sensors = (sensor(kind, id=name) for name, (kind, _) in SENSORS.items())
    rig = make_rig(*sensors, duration=0.3, traffic_density=1)
    return record(tmp_path_factory.mktemp("all") / "all", rig).folder


@pytest.fixture(scope="module")
def hero(recording):
    return republished(recording, recording.with_name("hero"))


@pytest.mark.parametrize("source", ["recording", "hero"])
def test_roles_and_frames_are_the_same_with_and_without_a_sidecar(source, request):
    with Bag(request.getfixturevalue(source)) as bag:
        catalogue = Catalogue(bag)
    assert (catalogue.sidecar is None) == (source == "hero")
    streams = catalogue.streams.values()
    for name, (_, role) in SENSORS.items():
        found = find_stream(streams, name)
        optical = "_optical" if found.kind is Kind.IMAGE else ""
        assert (found.role, found.frame_id) == (role, f"ego_vehicle/{name}{optical}")
        assert (found.name == name) == (source == "recording")
    assert [boxes.frame_id for boxes in catalogue.of_role(Role.BOXES_3D)] == ["map", "map"]
    assert default_reference(streams) is find_stream(streams, "e")


@pytest.mark.parametrize("source", ["recording", "hero"])
def test_a_folder_has_the_roles_of_its_bag_even_if_its_summary_lacks_them(
    source, request, tmp_path
):
    topics = (word for name in SENSORS for word in ("--topic", name))
    summary = Unpacked(request.getfixturevalue(source), tmp_path, *topics).summary
    for _ in range(2):
        streams = open_frames(tmp_path).streams.values()
        assert [find_stream(streams, name).role for name in SENSORS] == [
            r for _, r in SENSORS.values()
        ]
        for entry in summary["streams"].values():
            entry.pop("role", None)
        (tmp_path / "summary.json").write_text(json.dumps(summary))


def packed_depth():
    """A road under the sky, by CARLA's formula: (R + 256 G + 65536 B) / (2^24 - 1) km."""
    depth_m = np.r_[np.full(60, 1000), 160 / np.arange(1, 61)][:, None] + np.zeros(160)
    steps = (depth_m / 1000 * (2**24 - 1)).astype(int)
    return np.dstack([steps >> 16, steps >> 8 & 255, steps & 255]).astype("u1")


def coloured(ids):
    palette = np.zeros((14, 3), "u1")
    palette[[0, 1, 2, 10]] = (128, 64, 128), (232, 35, 244), (70, 70, 70), (180, 130, 70)
    return palette[ids]


@pytest.mark.parametrize(
    ("name", "encoding", "pixels", "role"),
    [
        ("/depth_camera/color/image", "bgr8", PHOTO, Role.COLOUR),
        ("/semantic_rig/image", "bgr8", PHOTO, Role.COLOUR),
        ("/labels", "mono8", PHOTO[..., 0], Role.COLOUR),
        ("/cam", "mono8", REGIONS * 0, Role.COLOUR),
        ("/cam", "mono8", np.uint8(REGIONS > 5) * 255, Role.COLOUR),
        ("/cam", "bgr8", PHOTO * 0, Role.COLOUR),
        ("/thermal", "mono16", PHOTO[..., 0].astype(np.uint16) * 200, Role.COLOUR),
        ("/rgb", "mono8", REGIONS, Role.LABELS),
        ("/cam", "bgr8", coloured(REGIONS), Role.LABELS),
        ("/semantic/image", "mono8", REGIONS * 0, Role.LABELS),
        ("/instance/image", "bgr8", coloured(REGIONS), Role.INSTANCES),
        ("/cam", "32SC1", REGIONS.astype("i4"), Role.INSTANCES),
        ("/rgb", "32FC1", REGIONS.astype("f4"), Role.DEPTH),
        ("/cam", "bgr8", packed_depth(), Role.DEPTH),
        ("/cam", "16UC1", PHOTO[..., 0].astype(np.uint16) * 200, Role.DEPTH),
        ("/cam", "bgr8", np.uint8(PHOTO > 240) * np.uint8([255, 0, 255]), Role.EVENTS),
    ],
)
def test_an_images_content_outweighs_its_name(name, encoding, pixels, role):
    assert image_role(name, encoding, pixels) is role


@pytest.mark.parametrize(
    "file", ["frames/opencalib_1/calib.jpg", "checkerboard/opencv_left/left01.jpg"]
)
def test_a_real_grey_photo_is_a_photo_however_dark(file):
    grey = cv2.imread(str(public_data(file)), cv2.IMREAD_GRAYSCALE)
    assert {image_role("/cam", "mono8", grey // 2**stops) for stops in range(8)} == {Role.COLOUR}


@pytest.mark.parametrize(
    "file",
    ["selma_town01/SEGCAM_FRONT.png", "carlascapes/Town10HD_000063_5026800_labelIds.png"],
)
def test_real_class_ids_are_labels_under_any_name(file):
    ids = cv2.imread(str(public_data(f"carla/{file}")), cv2.IMREAD_UNCHANGED)
    assert image_role("/cam", "mono8", ids) is Role.LABELS


@pytest.mark.parametrize("side", ["FRONT", "BACK"])
def test_carlas_raw_depth_is_no_photo(side):
    pixels = cv2.imread(str(public_data(f"carla/selma_town01/DEPTHCAM_{side}.png")))
    assert image_role("/cam", "bgr8", pixels) is Role.DEPTH


@pytest.mark.parametrize(
    ("name", "points", "role"),
    [
        ("/front", ring(200, extra=[("doppler", "f4")]), Role.RADAR),
        ("/radar", ring(200), Role.RADAR),
        ("/radar_mast/points", ring(200, extra=[("ring", "u2")]), Role.LIDAR),
        ("/fmcw", ring(50_000, extra=[("velocity", "f4")]), Role.LIDAR),
        ("/dvs", np.zeros(9, [("x", "u2"), ("y", "u2"), ("t", "f8"), ("pol", "i1")]), Role.EVENTS),
    ],
)
def test_a_clouds_content_outweighs_its_name(name, points, role):
    assert cloud_role(name, points) is role


def test_one_message_is_enough_for_a_live_node():
    data = messages().serialise(messages().image(T0, REGIONS, frame="/front"))
    stream, _ = examined("/cam", cdr.Payload(cdr.IMAGE, "cdr", data))
    assert (stream.role, stream.frame_id, stream.encoding) == (Role.LABELS, "front", "mono8")


def test_a_name_is_a_stream_a_topic_or_a_part_that_no_other_has():
    raw, packed, cloud, _ = streams = [
        stream_of_type("/front/image", cdr.IMAGE),
        stream_of_type("/front/image/compressed", cdr.COMPRESSED_IMAGE),
        stream_of_type("/front/top/points", cdr.POINT_CLOUD),
        stream_of_type("/top/camera_info", cdr.CAMERA_INFO),
    ]
    for name in ("/front/image", "front/image", "front_image"):
        assert find_stream(streams, name) is raw
    assert find_stream(streams, "compressed") is packed
    assert find_stream(streams, "top") is find_stream(streams, "front", Kind.CLOUD) is cloud
    for name, cause in (("front", "could mean"), ("fro", "no sensor"), ("", "no sensor")):
        with pytest.raises(BadInputError, match=cause):
            find_stream(streams, name)
    with pytest.raises(BadInputError, match="ambiguous"):
        default_reference([raw, packed])


def test_a_name_is_looked_up_among_the_sensors_of_the_wanted_kind():
    roles = {"front": Role.LIDAR, "radar_front": Role.RADAR, "radar_rear": Role.RADAR}
    streams = [Stream(name, Kind.CLOUD, f"/car/{name}", role=role) for name, role in roles.items()]
    assert one_stream(streams, Role.RADAR, "front").name == "radar_front"
    assert one_stream(streams, Role.LIDAR, "front").name == "front"
    assert one_stream(streams, Role.RADAR, "/car/front").name == "front"
    with pytest.raises(BadInputError, match=r"no radar left; there are: radar_front, radar_rear\."):
        one_stream(streams, Role.RADAR, "left")
    with pytest.raises(BadInputError, match="could mean"):
        one_stream(streams, Role.RADAR, "radar")
