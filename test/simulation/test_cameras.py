import itertools

import cv2
import numpy as np
import pytest

from carla_sync.geometry.handedness import CarlaPose
from carla_sync.rig.labels import label_table, tag_names
from carla_sync.simulation.builtin.world import Body, Cuboid, standing
from carla_sync.simulation.sensors.camera import depth_m, object_ids, semantic_tags
from support.data import public_data
from support.faults import Faulty
from support.recordings import P, image
from support.rigs import make_rig, sensor
from support.worlds import car, record, scene, wall

VGA = {"image_size_x": 640, "image_size_y": 480, "fov": 90}


def tagged(tags):
    bgra = np.zeros((1, len(tags), 4), np.uint8)
    bgra[0, :, 2] = tags
    return bgra


def classes(tags, choice, release):
    table = np.array(label_table(choice, release).class_by_tag, np.uint8)
    return table[semantic_tags(tagged(tags))][0].tolist()


def test_depth_decoding_equals_carlas_formula():
    bgra = np.random.default_rng(0).integers(0, 256, (130, 70, 4), np.uint8)
    b, g, r, _ = bgra.astype(float).transpose(2, 0, 1)
    expected = 1000 * (r + 256 * g + 65536 * b) / (2**24 - 1)
    np.testing.assert_allclose(depth_m(bgra), expected, rtol=2e-7)


def test_every_release_gives_the_same_class_ids():
    # Road, road line, sidewalk, building, person, car, sky, water, and a tag that does not exist.
    expected = [0, 0, 1, 2, 11, 13, 10, 255, 255]
    assert classes([7, 6, 8, 1, 4, 10, 13, 21, 99], "cityscapes", (0, 9, 13)) == expected
    for release in ((0, 9, 14), (0, 9, 16), (0, 10, 0)):
        assert classes([1, 24, 2, 3, 12, 14, 11, 23, 99], "cityscapes", release) == expected
        assert classes(list(range(1, 20)), "cityscapes", release) == list(range(19))


def test_raw_tags_and_a_rigs_own_map():
    assert classes([0, 14, 99], "raw", (0, 9, 16)) == [0, 14, 99]
    own = {"Car": 1, "Truck": 1, "Pedestrians": 2}
    assert classes([14, 15, 12, 1], own, (0, 9, 16)) == [1, 1, 2, 255]
    assert classes([10, 4, 14], own, (0, 9, 13)) == [1, 2, 255]
    assert label_table(own, (0, 9, 16)).names == {
        1: "Car+Truck",
        2: "Pedestrians",
        255: "unlabelled",
    }


def test_a_real_instance_image_decodes_to_carlas_classes():
    path = public_data("carla/carlascapes/Town10HD_000063_5026800_instance.png")
    bgra = cv2.cvtColor(cv2.imread(str(path)), cv2.COLOR_BGR2BGRA)
    blue, green, tags = bgra[..., :3].astype(int).transpose(2, 0, 1)
    expected = np.where((tags >= 1) & (tags <= 19), tags - 1, np.where(tags == 24, 0, 255))
    table = np.array(label_table("cityscapes", (0, 9, 15)).class_by_tag, np.uint8)
    np.testing.assert_array_equal(table[semantic_tags(bgra)], expected)
    # The data set's own semantic camera agrees on all but 2.4% of pixels.
    published = cv2.imread(str(path).replace("instance", "labelIds"), cv2.IMREAD_UNCHANGED)
    assert (table[published] == expected).mean() > 0.975
    ids, drawn = object_ids(bgra, tag_names((0, 9, 15)), None), green + 256 * blue
    np.testing.assert_array_equal(ids, np.where(drawn, 2**24 + tags * 65536 + drawn, 0))


def test_a_wall_and_a_car_on_the_left(tmp_path):
    views = [sensor(kind, VGA, x=0, z=1) for kind in ("rgb", "depth", "semantic", "instance")]
    world = scene(wall(20, half_width=15), car(70_000, standing(CarlaPose(12, -5))))
    recorded = record(tmp_path, make_rig(*views, duration=0.05), world)
    rgb, depth, semantic, instance = (image(recorded[f"{v['id']}/image"][0]) for v in views)
    # The car's rear is 10 m ahead and 5 m to the left: u = 319.5 - 320 * 0.5.
    on_car, on_wall, on_sky = (240, 160), (240, 480), (0, 630)
    assert (depth[on_car], depth[on_wall], depth[on_sky]) == pytest.approx((10, 20, 1000), abs=1e-3)
    assert (semantic[on_car], semantic[on_wall], semantic[on_sky]) == (13, 3, 10)
    assert (instance[on_car], instance[on_sky]) == (70_000, 0)
    assert instance[on_wall] >> 16 == 256 + 4
    assert (rgb[on_car].argmax(), rgb[on_wall].argmax()) == (0, 2)


def test_a_known_point_lands_on_its_pixel_for_a_tilted_mount(tmp_path):
    speck = Body([Cuboid((0, 0, 0), (0.05,) * 3, "Poles", (0, 0, 0))], standing(CarlaPose(9, 5, 3)))
    view = sensor("semantic", VGA, y=0.4, roll=12, pitch=8, yaw=25)
    recorded = record(tmp_path, make_rig(view, duration=0.05), scene(speck))
    info = recorded["semantic/camera_info"][0]
    point = np.linalg.inv(recorded.ego_from(info.header.frame_id)) @ (9, -5, 3, 1)
    u, v, w = info.p.reshape(3, 4) @ point
    rows, columns = np.nonzero(image(recorded["semantic/image"][0]) == 5)
    assert (columns.mean(), rows.mean()) == pytest.approx((u / w, v / w), abs=0.5)


@pytest.mark.slow
def test_lidar_and_depth_see_one_street(tmp_path):
    depth = sensor(
        "depth", {"image_size_x": 1280, "image_size_y": 720}, rate_hz=1, pitch=-5, yaw=20
    )
    recorded = record(tmp_path, make_rig(depth, sensor("lidar", yaw=-90), duration=6))
    errors = recorded.depth_errors(recorded["lidar"][-1], "depth")
    assert len(errors) > 1000
    assert np.median(abs(errors)) < 0.02


@pytest.mark.parametrize(
    ("lost", "missing"), [((), 0), ((2, 4), 2), ((8, 10), 2), ((16, 18, 20), 3), ((2, 10, 20), 3)]
)
def test_images_that_a_camera_on_its_own_timer_loses_are_counted(tmp_path, lost, missing):
    ticks = itertools.count(1)
    simulator = Faulty("rgb", lambda bgra: None if next(ticks) in lost else bgra)
    recorded = record(tmp_path, make_rig(sensor("rgb", {"sensor_tick": 0.1})), simulator)
    for topic in ("rgb/image", "rgb/camera_info", "rgb/boxes", "objects"):
        entry = recorded.sidecar["topics"][f"{P}/{topic}"]
        assert (entry["expected"], entry["written"]) == (10, 10 - missing)
        assert entry["left_out"] == ({"not_delivered": missing} if missing else {})
