import shutil

import numpy as np
import pytest
import yaml

from carla_sync.calibration import beams
from carla_sync.dataset.sources.opening import open_frames
from carla_sync.errors import CarlaSyncError
from support import drives, faults, streets
from support.data import public_data
from support.foreign_bags import run, write_bag
from support.recordings import Recorded, cloud, xyz
from support.rigs import sensor

KEYS = "elevation_offset_deg", "range_offset_m"
RAYS = {"channels": 32, "points_per_second": 160_000, "noise_stddev": 0.01}
ERRORS = {"elevation_deg": 0.1, "range_m": 0.03}


def rms(values):
    return np.sqrt(np.mean(np.square(values)))


@pytest.mark.slow
def test_errors_fall_fivefold_on_a_swaying_drive(tmp_path):
    lidar = sensor("lidar", RAYS, sweep="raw", beam_errors=ERRORS)
    bag = faults.drive(tmp_path / "bag", lidar, simulator=faults.swaying(), duration=2, tick_hz=10)
    said = run("calibrate", "beams", bag, "-o", tmp_path / "beams.yaml")
    found = yaml.safe_load((tmp_path / "beams.yaml").read_text())
    truth = Recorded(bag).sidecar["sensors"]["lidar"]["flaws"]["beam_errors"]
    for key in KEYS:
        errors = np.subtract(found[key], truth[key])
        assert rms(errors) < rms(truth[key]) / 5
        assert np.mean(abs(errors) < 3 * np.array(found["standard_deviations"][key])) > 0.9
    assert found["improved"] and "The largest offsets are" in said
    # What remains of a plane's thickness is the range noise, seen at a slant.
    assert (
        found["held_out_thickness_m"] < RAYS["noise_stddev"] < found["held_out_thickness_before_m"]
    )


@pytest.mark.slow
def test_a_level_drive_shows_even_the_level_and_the_steepest_rings_if_there_is_no_noise(tmp_path):
    lidar = sensor("lidar", RAYS | {"noise_stddev": 0}, beam_errors=ERRORS)
    bag = faults.drive(tmp_path / "bag", lidar, duration=2.5, tick_hz=10)
    found = beams.calibrate_beams(bag)
    truth = Recorded(bag).sidecar["sensors"]["lidar"]["flaws"]["beam_errors"]
    for key in KEYS:
        assert rms(np.subtract(getattr(found, key), truth[key])) < rms(truth[key]) / 10


def test_neighbours_are_averaged_only_within_one_ring_and_one_surface():
    """Two rings see a wall at 10 m, and a post at 5 m in front of it."""
    rings, columns = np.indices((2, 402)).reshape(2, -1)
    azimuth = np.radians(0.2 * (columns - 200))
    depths_m = np.where((columns > 101) & (columns < 131), 5, 10)
    points = np.column_stack([np.ones(804), np.tan(azimuth), 0.02 * rings]) * depths_m[:, None]
    order = np.random.default_rng(0).permutation(804)
    groups = order[beams._neighbours(points[order], rings[order], 200)]
    assert groups.shape[1] == 4 and groups.size > 780
    assert not np.ptp(rings[groups], axis=1).any() and not np.ptp(depths_m[groups], axis=1).any()


def test_a_sound_lidar_gets_no_offsets(tmp_path):
    bag = faults.drive(tmp_path / "bag", sensor("lidar", RAYS), duration=0.4, tick_hz=10)
    found = beams.calibrate_beams(bag)
    assert not found.improved and not np.any([found.elevation_offset_deg, found.range_offset_m])
    # With limits of 10 and -30 degrees, ring 8 is level, and slides along any wall as it rises.
    assert 8 in found.undetermined.elevation_offset_deg
    assert any("elevation offset of ring" in note.sentence for note in found.warnings)


def test_the_sidecars_truth_undoes_the_simulators_errors(tmp_path):
    lidars = sensor("lidar", id="sound"), sensor("lidar", id="bent", beam_errors=ERRORS)
    bag = faults.drive(tmp_path / "bag", *lidars, duration=0.2, tick_hz=10)
    truth = Recorded(bag).sidecar["sensors"]["bent"]["flaws"]["beam_errors"]
    sound, bent = (cloud(Recorded(bag)[name][0]) for name in ("sound", "bent"))
    ranges_m = [np.linalg.norm(xyz(points), axis=1) for points in (sound, bent)]
    elevations_deg = np.degrees(np.arcsin(np.array([sound["z"], bent["z"]]) / ranges_m))
    for key, (true, recorded) in zip(KEYS, (elevations_deg, ranges_m), strict=True):
        assert np.allclose(true - recorded, np.array(truth[key])[bent["ring"]], atol=1e-4)
    assert 0.05 < rms(truth[KEYS[0]]) < 0.15 and 0.015 < rms(truth[KEYS[1]]) < 0.045

    (file := tmp_path / "beams.yaml").write_text(yaml.safe_dump(truth | {"lidar": "bent"}))
    run("rewrite", bag, "-o", tmp_path / "fixed", "--beams", file)
    fixed = cloud(Recorded(tmp_path / "fixed")["bent"][0])
    assert np.allclose(xyz(fixed), xyz(sound), atol=1e-4)
    assert (fixed[["intensity", "ring"]] == bent[["intensity", "ring"]]).all()
    said = run("rewrite", tmp_path / "fixed", "-o", tmp_path / "twice", "--beams", file, code=2)
    assert "already been added" in said


def in_a_hedge(points):
    depths_m = np.random.default_rng(0).uniform(4, 12, len(points))
    return points * (depths_m / np.linalg.norm(points, axis=1))[:, None]


def pillars(tmp_path, change=lambda points: points, **columns):
    points = streets.sweep(lambda _: drives.pose(), 0)[0]
    elevation_deg = np.degrees(np.arcsin(points[:, 2] / np.linalg.norm(points, axis=1)))
    rings = np.rint((elevation_deg + 12) * 19 / 26)
    columns = dict.fromkeys(columns, rings)
    layout = [(name, "u2") for name in columns]
    return write_bag(tmp_path, [drives.lidar(streets.ns(0), change(points), layout, **columns)])


@pytest.mark.parametrize(
    ("change", "columns", "cause"),
    [
        (lambda points: np.add(points, (1, 0, 2)), {"ring": True}, "not cones"),
        (np.random.default_rng(0).permutation, {}, "do not show which ring"),
        (in_a_hedge, {"ring": True}, "too few flat"),
    ],
)
def test_clouds_that_cannot_show_the_beams_are_refused(tmp_path, change, columns, cause):
    with pytest.raises(CarlaSyncError, match=cause):
        beams.calibrate_beams(pillars(tmp_path, change, **columns))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({KEYS[0]: [0.1] * 20}, "a number for each ring"),
        ({KEYS[0]: [0.1] * 20, KEYS[1]: [30] * 20}, "at most 5 degrees and 1 m"),
        (dict.fromkeys(KEYS, (0.1,) * 16), "has offsets for 16 rings"),
        (dict.fromkeys(KEYS, (0.1,) * 20) | {"lidar_frame": "roof"}, "the bag does not have"),
    ],
)
def test_rewrite_refuses_a_file_that_does_not_fit(tmp_path, content, cause):
    (file := tmp_path / "beams.yaml").write_text(yaml.safe_dump(content))
    bag = pillars(tmp_path, ring=True)
    assert cause in run("rewrite", bag, "-o", tmp_path / "new", "--beams", file, code=2)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("stored", [np.asarray, np.transpose], ids=["rows", "columns"])
def test_an_organised_cloud_needs_no_ring_field_even_if_rings_see_only_sky(tmp_path, stored):
    rings, columns = np.indices((8, 90))
    elevation, azimuth = np.radians([2.0 * rings - 8, 4.0 * columns])
    level = np.cos(elevation)
    rays = level * np.cos(azimuth), level * np.sin(azimuth), np.sin(elevation)
    # Rings 5 and 6 each see one building, and ring 7 sees nothing.
    is_hit = (rings < 5) | ((rings < 7) & (columns // 20 == rings - 4))
    points = np.rec.fromarrays(np.where(is_hit, 20, np.nan) * rays, [(a, "f4") for a in "xyz"])
    topic, stamp_ns, message = drives.lidar(streets.ns(0), xyz(stored(points).ravel()))
    message.height, message.width = stored(points).shape
    message.row_step = message.width * message.point_step
    bag = write_bag(tmp_path, [(topic, stamp_ns, message)])
    offsets = {KEYS[0]: [0] * 8, KEYS[1]: (np.arange(8) / 100).tolist()}
    (file := tmp_path / "beams.yaml").write_text(yaml.safe_dump(offsets))
    run("rewrite", bag, "-o", tmp_path / "new", "--beams", file)
    with open_frames(tmp_path / "new") as frames:
        moved = frames.captures(frames.reference)[0].load()
    assert moved.shape == stored(points).shape
    ranges_m = np.linalg.norm(xyz(stored(moved)[is_hit]), axis=1)
    assert ranges_m == pytest.approx(20 + rings[is_hit] / 100, abs=1e-4)


def test_kittis_rings_are_told_from_the_order_of_its_points(tmp_path):
    points = drives.kitti_frame("raw")[1][:, :3]
    bag = write_bag(tmp_path, [drives.lidar(streets.ns(0), points)])
    offsets = {KEYS[0]: [0] * 64, KEYS[1]: (np.arange(64) / 100).tolist()}
    (file := tmp_path / "beams.yaml").write_text(yaml.safe_dump(offsets))
    run("rewrite", bag, "-o", tmp_path / "new", "--beams", file)
    with open_frames(tmp_path / "new") as frames:
        moved = xyz(frames.captures(frames.reference)[0].load())
    rings = np.rint(100 * (np.linalg.norm(moved, axis=1) - np.linalg.norm(points, axis=1)))
    elevations = np.arctan2(points[:, 2], np.hypot(*points.T[:2]))
    # The HDL-64E has 64 lasers, from 2 degrees up to 24 degrees down.
    medians_deg = np.degrees([np.median(elevations[rings == ring]) for ring in range(64)])
    assert (np.diff(medians_deg) < 0).all()
    assert medians_deg[[0, -1]] == pytest.approx([2, -24], abs=1)


def test_a_real_standing_lidar_gets_no_wild_elevations(tmp_path):
    (folder := tmp_path / "pointcloud").mkdir()
    for pose in (3, 5):
        shutil.copy(public_data(f"checkerboard/acfr_vlp16/pcd/pose{pose}_full.pcd"), folder)
    assert np.abs(beams.calibrate_beams(tmp_path).elevation_offset_deg).max() < 0.2
