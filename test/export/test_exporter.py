import pytest

from support.drives import export
from support.foreign_bags import republished, run
from support.rigs import make_rig, sensor
from support.worlds import car, record, scene, straight


def test_a_failed_export_leaves_nothing_and_none_overwrites(street, tmp_path):
    blind = record(tmp_path / "blind", make_rig(sensor("lidar"), duration=0.2)).folder
    common = "export", "--format", "kitti", "--every", 25, "-o"
    said = run(*common, tmp_path / "out", street.folder, blind, code=2)
    assert "blind" in said and "no image" in said and not (tmp_path / "out").exists()
    assert "never overwritten" in run(*common, blind, street.folder, code=2)
    assert "does not apply" in run(
        *common, tmp_path / "out", street.folder, "--bev-range", 9, code=2
    )


def test_the_draft_of_a_killed_export_is_no_obstacle(street, tmp_path):
    (tmp_path / ".draft/bev").mkdir(parents=True)
    (tmp_path / ".draft/bev/000009.npy").touch()
    export("bev", tmp_path, street.folder, "--every", 25)
    assert sorted(path.name for path in tmp_path.glob("**/*.npy")) == ["000000.npy", "000001.npy"]


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    """A recording, and its messages under /carla/hero with no sidecar. The class ids come first
    by name, and their camera is the further left, so either rule of choice would take them."""
    folder, view = tmp_path_factory.mktemp("hero"), {"image_size_x": 160, "image_size_y": 90}
    cameras = sensor("semantic", view, id="a", y=-0.2), sensor("rgb", view, id="b")
    rig = make_rig(sensor("lidar"), *cameras, duration=0.6)
    own = record(folder / "own", rig, scene(car(5, straight(0, 10, 1)))).folder
    return {"own": own, "hero": republished(own, folder / "hero")}


@pytest.mark.parametrize(
    ("layout", "same"),
    [("kitti", ["**/*.png", "**/label_2/*"]), ("nuscenes", ["**/*.jpg", "**/*.bin"])],
)
def test_a_republished_recording_exports_its_colour_camera_and_boxes(
    recordings, tmp_path, layout, same
):
    own, hero = (
        export(layout, tmp_path / name, bag)["bags"][0] for name, bag in recordings.items()
    )
    assert hero["topics"]["/carla/hero/b/image"]["exported"] == 6
    assert hero["topics"]["/carla/hero/a/image"]["left_out"] == {"not_in_this_format": 6}
    assert hero["boxes"] == own["boxes"] and hero["boxes"]["exported"] == hero["samples"]
    for pattern in same:
        ours, theirs = (
            {path.name: path.read_bytes() for path in (tmp_path / name).glob(pattern)}
            for name in recordings
        )
        assert len(ours) == 6 and ours == theirs
