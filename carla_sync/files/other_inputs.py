"""Recognises an input of the wrong kind, such as a KITTI folder that is given in place of a bag,
and says what to do with it."""

import re
from contextlib import suppress
from pathlib import Path

from carla_sync.errors import BadInputError

PLY_ADVICE = "PLY is not read, so convert the clouds to PCD, for example with pcl_ply2pcd"
_KITTI_PARTS = ("velodyne", "velodyne_points", "image_2", "image_02")
# KITTI's benchmark, odometry and raw downloads have those folders in these places.
_KITTI_PLACES = ("", "training/", "testing/", "*_sync/", "*/*_sync/", "sequences/*/")
_LAYOUT = "image/<camera>/ and pointcloud/<lidar>/"


def refuse_other_input(path: Path, wanted: str) -> None:
    """Raises BadInputError with advice if `path` is a recognised kind of input, such as a KITTI
    folder. Call it once `path` is known not to be the `wanted` kind, such as "a bag"."""
    with suppress(OSError):
        if found := (_of_folder if path.is_dir() else _of_file)(path):
            raise BadInputError(f"{path} is {found[0]}, not {wanted}; {found[1]}.")


def _of_folder(folder: Path) -> tuple[str, str] | None:
    def has(*patterns: str) -> bool:
        return any(next(folder.glob(pattern), None) for pattern in patterns)

    if has("campaign.json"):
        return "a campaign's folder", (
            "give one of the runs in it. `export` and the Python API take the whole folder, and "
            "`campaign FILE -o FOLDER` resumes it"
        )
    if has("image/", "pointcloud/"):
        return "an unpacked folder", (
            "`view`, `overlay`, `export`, `calibrate`, `evaluate` and `replay` take that, and the "
            "other commands need the bag that it came from"
        )
    if has(*(f"{place}{part}/" for place in _KITTI_PLACES for part in _KITTI_PARTS)):
        return "a KITTI folder", (
            "copy or link its images to image/image_2/, its clouds to pointcloud/velodyne/ and "
            "its calibration file to calibration/, and give that file as the extrinsics too"
        )
    if has("v1.0-*/sample_data.json"):
        return "a nuScenes dataset", "convert it to a bag first, or read it with nuscenes-devkit"
    if has("*.ply", "*/*.ply"):
        return "a folder of PLY files", f"{PLY_ADVICE}, and lay the files out as {_LAYOUT}"
    if has("*.pcd", "*.bin"):
        return "a folder of loose clouds", f"lay the files out as {_LAYOUT}"
    if has("*/metadata.yaml"):
        return "a folder of several bags", "name the bag that you mean"
    return None


def _of_file(file: Path) -> tuple[str, str] | None:
    if not file.is_file():
        return None
    with file.open("rb") as opened:
        start = opened.read(1 << 16)
    if re.match(rb"ply\r?\n", start):
        return "a PLY file", f"{PLY_ADVICE}, and lay the files out as {_LAYOUT}"
    if file.name == "campaign.json":
        return (
            "a campaign's manifest",
            "give one of the campaign's runs, or give the campaign's folder to `export`",
        )
    if file.suffix in (".yaml", ".yml") and re.search(rb"^matrix *:", start, re.MULTILINE):
        return "a campaign's file", "record it with `carla-sync campaign`"
    return None
