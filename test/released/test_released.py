"""What commit 757b230 stored opens whole, and gives the results that it gave then."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import yaml
from released.facts import FACTS, STORED, command, unworded

from support.campaigns import assert_complete_exactly_once, files_of, listing, run

EXPECTED = json.loads((Path(__file__).parent / "expected.json").read_text())
# What the changelog's upgrade steps alter in an export: the split, the order of rings, and boxes
# with no point.
ALTERED = ("ImageSets/", "splits", ".pcd.bin", "category", "instance", "sample_annotation")


def unaltered(facts):
    kept = {name: fact for name, fact in facts.items() if not any(map(name.count, ALTERED))}
    kept.pop("exporter_version", None)
    if "records" in kept:
        kept["records"] = unaltered(kept["records"])
        kept["bags"] = [{k: v for k, v in bag.items() if k != "boxes"} for bag in kept["bags"]]
    return kept | {name: unaltered(kept[name]) for name in kept.keys() & {"export.json"}}


def assert_holds(found, expected, place="the result"):
    """`found` may have more keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in found, f"{place} lacks {key}"
            assert_holds(found[key], value, f"{place}: {key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), place
        for index, pair in enumerate(zip(found, expected, strict=True)):
            assert_holds(*pair, f"{place}: {index}")
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=1e-6, abs=1e-6), place
    else:
        assert found == expected, place


def document(path):
    return unworded((json.loads if path.suffix == ".json" else yaml.safe_load)(path.read_text()))


@pytest.mark.parametrize("name", EXPECTED)
def test_the_results_are_those_of_the_release(name, tmp_path):
    expected = unaltered(EXPECTED[name]) if name.startswith("export") else EXPECTED[name]
    assert_holds(FACTS[name](tmp_path), expected)


def test_the_recording_unpacks_to_the_stored_folder(tmp_path):
    command("unpack", STORED / "recording", "-o", tmp_path)
    files = [path for path in (STORED / "unpacked").rglob("*") if path.is_file()]
    assert len(files) == 23
    for then in files:
        now = tmp_path / then.relative_to(STORED / "unpacked")
        if then.suffix == ".png":
            images = (cv2.imread(str(path), cv2.IMREAD_UNCHANGED) for path in (now, then))
            np.testing.assert_array_equal(*images)
        elif then.suffix in (".json", ".yaml"):
            assert_holds(document(now), document(then), then.name)
        else:
            assert now.read_bytes() == then.read_bytes(), then


def test_the_sidecar_repeats_its_run(tmp_path):
    command("collect", STORED / "recording/metadata.json", "-o", tmp_path)
    then, now = (document(folder / "metadata.json") for folder in (STORED / "recording", tmp_path))
    keys = ("status", "rig", "sensors", "topics", "sync", "labels", "label_table")
    assert_holds(now, {key: then[key] for key in keys})


def test_calibrate_starts_from_the_calibration_files(tmp_path):
    command("collect", STORED / "boards.yaml", "--simulator", "builtin", "-o", tmp_path / "boards")
    command(
        *("calibrate", "board", tmp_path / "boards", "--board", "7x5", "--square", "0.1"),
        *("--intrinsics", STORED / "intrinsics.yaml", "--initial", STORED / "extrinsics.yaml"),
        *("-o", tmp_path / "again.yaml"),
    )
    # The stored focal length is 0.2% long, which is 8 mm at the boards' 4 m.
    assert 0.003 < document(tmp_path / "again.yaml")["start"]["error"] < 0.02


@pytest.mark.slow
def test_the_half_finished_campaign_resumes(tmp_path):
    pytest.importorskip("distributed")
    folder = shutil.copytree(STORED / "campaign", tmp_path / "campaign")
    then, kept = listing(folder), files_of([folder / "00001_seed1"])
    assert [entry["status"] for entry in then["runs"]] == ["complete", "failed", "pending"]
    done = run("campaign", STORED / "campaign.yaml", "-o", folder)
    assert done.returncode == 0, done.stderr
    assert_complete_exactly_once(folder, 3)
    assert files_of([folder / "00001_seed1"]) == kept
    for entry in then["runs"]:
        entry["status"] = "complete"
    assert_holds(listing(folder), then)
