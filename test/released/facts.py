"""What the commands and the API find in the stored files, as plain data with no wording.

It uses only what the manual of 757b230 promises, so that the same file runs on that commit and
writes `expected.json`.
"""

import json
import shutil
import tempfile
from pathlib import Path

import cv2
import numpy as np
from click.testing import CliRunner

from carla_sync.api import open_dataset
from carla_sync.cli.main import main

STORED = Path(__file__).parent / "stored"
WORDING = {"message", "reason", "notes", "warnings", "recorder_version", "unpacker_version"}


def command(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def unworded(content):
    if isinstance(content, dict):
        return {key: unworded(value) for key, value in content.items() if key not in WORDING}
    return [unworded(value) for value in content] if isinstance(content, list) else content


def moments(values):
    """The second mean is weighted by position, so that it also depends on the order."""
    flat = np.ravel(values).astype(float)
    ramp = np.linspace(0, 1, flat.size)
    return [*np.shape(values), *([flat.mean(), (flat * ramp).mean()] if flat.size else [])]


def projected(frame):
    return [moments(values) for values in frame.project("front")]


def opened(source):
    with open_dataset(STORED / source) as dataset:
        return {
            "reference": dataset.reference,
            "cameras": sorted(dataset.cameras),
            "frames": [_frame(frame) for frame in dataset],
        }


def _frame(frame):
    cloud, boxes = frame.cloud(), frame.boxes()
    return {
        "name": frame.name,
        "stamps_ns": frame.stamps_ns,
        "images": {name: moments(frame.image(name)) for name in ("front", "classes")},
        "cloud": {field: moments(cloud[field]) for field in cloud.dtype.names},
        "radar_points": len(frame.cloud("radar")),
        "samples": {name: frame.sample(name) for name in ("imu", "gnss")},
        "pose": moments(frame.pose()),
        "projected": projected(frame),
        "boxes": boxes and [moments(boxes.world_from_box), moments(boxes.size_m)],
    }


def inspected(_scratch):
    report = json.loads(command("inspect", STORED / "recording", "--json"))
    errors = [found["code"] for found in report["findings"] if found["severity"] == "error"]
    return {"topics": unworded(report["topics"]), "errors": errors}


def exported(scratch, layout, source="recording"):
    folder = scratch / "export"
    command("export", STORED / source, "--format", layout, "-o", folder)
    files = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return {str(path.relative_to(folder)): _content(path) for path in files}


def _content(path):
    if path.name == "export.json":
        return unworded(json.loads(path.read_text().replace(f"{STORED}/", "")))
    if path.suffix == ".json":
        table = json.loads(path.read_text())
        return {"rows": len(table), "numbers": moments(sorted(_numbers(table)))}
    if path.suffix == ".txt":
        words = path.read_text().split()
        numbers = [float(word) for word in words if word[0] in "-0123456789"]
        return [" ".join(word for word in words if word[0].isalpha()), moments(numbers)]
    if path.suffix == ".bin":
        return moments(np.fromfile(path, np.float32))
    if path.suffix == ".npy":
        return moments(np.load(path))
    # A lossy picture's pixels depend on the version of its library.
    return list(cv2.imread(str(path)).shape) if path.suffix in (".jpg", ".png") else "present"


def _numbers(content):
    if isinstance(content, dict):
        content = list(content.values())
    if isinstance(content, list):
        return [number for value in content for number in _numbers(value)]
    return [content] if isinstance(content, int | float) else []


def recovered(scratch):
    folder = shutil.copytree(STORED / "killed", scratch / "killed")
    command("recover", folder)
    with open_dataset(folder) as dataset:
        frames = [projected(frame) for frame in dataset]
    return {
        "sidecar": unworded(json.loads((folder / "metadata.json").read_text())),
        "table": (folder / "sync_timestamps.csv").read_text().splitlines(),
        "frames": frames,
    }


def with_extrinsics(_scratch):
    with open_dataset(STORED / "recording", extrinsics=STORED / "extrinsics.yaml") as dataset:
        return [projected(frame) for frame in dataset]


def with_both_files(scratch):
    """A folder made by hand, which has no calibration but these."""
    for kind in ("image/front", "pointcloud/top", "calibration"):
        (scratch / kind).mkdir(parents=True)
    cv2.imwrite(str(scratch / "image/front/a.png"), np.zeros((540, 960, 3), np.uint8))
    shutil.copy(STORED / "unpacked/pointcloud/top/000000.pcd", scratch / "pointcloud/top/a.pcd")
    shutil.copy(STORED / "intrinsics.yaml", scratch / "calibration/front.yaml")
    with open_dataset(scratch, extrinsics=STORED / "extrinsics.yaml") as dataset:
        return projected(dataset[0])


FACTS = {
    "open_recording": lambda _scratch: opened("recording"),
    "open_unpacked": lambda _scratch: opened("unpacked"),
    "inspect": inspected,
    "export_nuscenes": lambda scratch: exported(scratch, "nuscenes"),
    "export_kitti": lambda scratch: exported(scratch, "kitti"),
    "export_bev": lambda scratch: exported(scratch, "bev"),
    "export_campaign": lambda scratch: exported(scratch, "kitti", "campaign"),
    "recover": recovered,
    "extrinsics": with_extrinsics,
    "intrinsics_and_extrinsics": with_both_files,
}

if __name__ == "__main__":
    lines = []
    for name, find in FACTS.items():
        with tempfile.TemporaryDirectory() as scratch:
            lines.append(f'"{name}": {json.dumps(find(Path(scratch)))}')
    print("{\n" + ",\n".join(lines) + "\n}")
