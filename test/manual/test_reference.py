"""The reference's tables list exactly what the code has.

The launch files and the nodes import ROS, so their source is parsed instead of imported.
"""

import ast
import re
from types import SimpleNamespace
from typing import get_args

import pytest

from carla_sync import __version__
from carla_sync.calibration.beams import BeamCalibration
from carla_sync.calibration.board.calibrate import BoardCalibration
from carla_sync.calibration.imu.calibrate import ImuCalibration
from carla_sync.calibration.intrinsics import IntrinsicCalibration
from carla_sync.calibration.lidar import LidarCalibration
from carla_sync.calibration.radar import RadarCalibration
from carla_sync.calibration.scene import SceneCalibration
from carla_sync.campaign.plan import CampaignFile
from carla_sync.dataset.sources.folder_summary import FolderSummary
from carla_sync.evaluation.class_images import Scores
from carla_sync.evaluation.detections import DetectionScores
from carla_sync.messages import topics
from carla_sync.recording.sidecar import Sidecar
from carla_sync.rig import model
from support.foreign_bags import run
from support.manual import ROOT, code_words, names, prose, table
from support.rigs import EVENT_KINDS, KINDS, make_rig, sensor
from support.worlds import record

NODES = ROOT / "carla_sync/nodes"
# The source files in which each node declares its parameters.
DECLARED_IN = {
    "bridge_node": ["bridge/*.py"],
    "sync_node": ["sync/*.py", "parameters.py"],
    "recorder_node": ["recorder/*.py", "parameters.py"],
    "player_node": ["player.py", "bridge/lockstep.py"],
    "monitor_node": ["monitor.py"],
}


def constant(path, name, **scope):
    """Evaluates the expression that a module assigns to a name."""
    for statement in ast.parse(path.read_text()).body:
        match statement:
            case (
                ast.Assign(targets=[ast.Name(id=found)]) | ast.AnnAssign(target=ast.Name(id=found))
            ) if found == name:
                return eval(ast.unparse(statement.value), scope)
    raise LookupError(f"{path} does not define {name}.")


def assert_same_defaults(rows, defaults):
    """Compares the defaults that are plain values. The table describes the others in words."""
    for row in rows:
        keys, cells = code_words(row[0]), row[1].split(", ")
        for key, cell in zip(
            keys, cells if len(cells) == len(keys) else [row[1]] * len(keys), strict=True
        ):
            default, stated = defaults[key], cell.strip("`")
            if isinstance(default, bool):
                assert stated == str(default).lower(), key
            elif default and isinstance(default, str):
                assert stated == default, key
            elif default and isinstance(default, int | float):
                assert float(stated) == default, key


@pytest.mark.parametrize("file", sorted(path.name for path in ROOT.glob("launch/*.launch.py")))
def test_launch_arguments(file):
    shared = "LOCKSTEP_ARGUMENTS", "STORAGE_ARGUMENT"
    launching = SimpleNamespace(**{name: constant(NODES / "launching.py", name) for name in shared})
    arguments = constant(ROOT / "launch" / file, "ARGUMENTS", launching=launching)
    assert names("launch.md", file) == arguments.keys()
    defaults = {name: default for name, (default, _) in arguments.items()}
    assert_same_defaults(table("launch.md", file), defaults)


def test_arguments_of_every_launch_file():
    arguments = constant(NODES / "launching.py", "_COMMON_ARGUMENTS")
    assert names("launch.md", "Every launch file") == arguments.keys()


def declared_parameters(path):
    return set(re.findall(r'\.declare\w*\(\s*"(\w+)"', path.read_text()))


@pytest.mark.parametrize("node", DECLARED_IN)
def test_node_parameters(node):
    paths = [path for pattern in DECLARED_IN[node] for path in NODES.glob(pattern)]
    declared = set().union(*map(declared_parameters, paths))
    if node == "bridge_node":
        declared |= constant(NODES / "bridge/node.py", "_RIG_KEYS").keys()
    assert names("nodes.md", node) == declared


def test_no_other_file_declares_a_parameter():
    known = {path for globs in DECLARED_IN.values() for one in globs for path in NODES.glob(one)}
    assert {path for path in NODES.rglob("*.py") if declared_parameters(path)} <= known


@pytest.mark.parametrize(
    ("page", "heading", "section"),
    [
        ("rigs.md", "Top level", model.Rig),
        ("rigs.md", "Sensors", model.Sensor),
        ("rigs.md", "Scenario", model.Scenario),
        ("rigs.md", "Sync", model.SyncSection),
        ("rigs.md", "Recording", model.RecordingSection),
        ("campaigns.md", "The campaign file", CampaignFile),
    ],
)
def test_keys_of_rigs_and_campaigns(page, heading, section):
    fields = section.model_fields
    assert names(page, heading) == fields.keys()
    defaults = {name: field.default for name, field in fields.items()}
    assert_same_defaults(table(page, heading), defaults)


@pytest.mark.parametrize(
    ("page", "heading", "document"),
    [
        ("recordings.md", "metadata.json", Sidecar),
        ("unpack.md", "summary.json", FolderSummary),
        ("evaluation.md", "scores.json", DetectionScores),
        ("evaluation.md", "Predicted class images", Scores),
    ],
)
def test_keys_of_json_files(page, heading, document):
    assert names(page, heading) == document.model_fields.keys()


def stored_keys(annotation):
    """Yields the keys that a model writes, at any depth. A rig has a page of its own."""
    for argument in get_args(annotation):
        yield from stored_keys(argument)
    if annotation is not model.Rig:
        for name, field in getattr(annotation, "model_fields", {}).items():
            if not field.exclude:
                yield field.serialization_alias or name
                yield from stored_keys(field.annotation)


@pytest.mark.parametrize(
    ("page", "document"),
    [
        ("recordings.md", Sidecar),
        ("unpack.md", FolderSummary),
        ("evaluation.md", DetectionScores),
        ("evaluation.md", Scores),
        ("calibration.md", IntrinsicCalibration),
        ("calibration.md", BoardCalibration),
        ("calibration.md", SceneCalibration),
        ("calibration.md", LidarCalibration),
        ("calibration.md", ImuCalibration),
        ("calibration.md", RadarCalibration),
        ("calibration.md", BeamCalibration),
    ],
)
def test_nested_keys_and_those_of_calibrations_are_named_on_their_page(page, document):
    in_code = " ".join(code_words(prose(ROOT / "docs/reference" / page)))
    keys = set(stored_keys(document))
    assert keys and not keys - set(re.findall(r"\w+", in_code))


def record_every_sensor(folder, interface):
    kinds = [*KINDS, *EVENT_KINDS]
    pole = sensor("lidar", id="pole", attach_to="world")
    rig = make_rig(*map(sensor, kinds), pole, duration=0.1, interface=interface)
    record(folder, rig)
    return Sidecar.model_validate_json((folder / "metadata.json").read_text())


def as_in_the_manual(topic):
    sensors = "|".join([*KINDS, *EVENT_KINDS])
    topic = topic.replace("/carla/pole", "P/<id>").replace(topics.EGO, "P")
    return re.sub(rf"^P/({sensors})\b", "P/<id>", topic)


def test_topics_and_their_types(tmp_path):
    recorded = record_every_sensor(tmp_path / "run", "standard").topics
    found = {(as_in_the_manual(name), one.type.split("/")[-1]) for name, one in recorded.items()}
    # Only a run that a ROS node drives has this topic.
    found.add((as_in_the_manual(topics.Ego().drive_command), "DiagnosticArray"))
    rows = table("topics.md", "Recorded topics")
    assert {(name, row[1].strip("`")) for row in rows for name in code_words(row[0])} == found


def test_topics_of_the_ros_bridge_interface(tmp_path):
    recorded = record_every_sensor(tmp_path / "run", "ros_bridge").topics
    assert names("ros-bridge.md", "Topics") == set(map(as_in_the_manual, recorded))


def test_files_of_a_recording_and_of_an_unpacked_folder(tmp_path):
    record(tmp_path / "run", make_rig(sensor("rgb"), sensor("lidar"), duration=0.1))
    files = {path.name for path in (tmp_path / "run").iterdir()}
    assert names("recordings.md", "The folder") == files | {"data_0.db3"}

    run("unpack", tmp_path / "run", "-o", tmp_path / "frames")
    paths = [path.relative_to(tmp_path / "frames") for path in tmp_path.glob("frames/**/*.*")]
    files = {re.sub(r"/(rgb|lidar|odometry)\b", "/<stream>", str(path)) for path in paths}
    assert names("unpack.md", "The folder") == files


def test_the_changelog_and_the_ros_package_have_the_current_version():
    assert re.search(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.M)[1] == __version__
    assert f"<version>{__version__}</version>" in (ROOT / "package.xml").read_text()
