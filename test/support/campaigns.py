"""Campaigns, written and run as users do."""

import json
import shlex
import subprocess
from contextlib import contextmanager

import yaml

from support.processes import command, wait_until
from support.recordings import Recorded
from support.rigs import sensor, write_rig


def write_campaign(folder, *sensors, **keys):
    write_rig(folder / "rig.yaml", *(sensors or [sensor("lidar"), sensor("rgb")]), duration=0.5)
    content = {"rig": "rig.yaml"} | ({} if "servers" in keys else {"simulator": "builtin"}) | keys
    path = folder / "campaign.yaml"
    path.write_text(yaml.safe_dump(content, sort_keys=False))
    return path


def stalling_python(folder, python, name):
    """A program for --python under which this run lasts until it is stopped, so that a test
    need not race it."""
    lengthen = f'/"name": "{name}/s/"duration": 0.5/"duration": 3000/'
    path = folder / "stalling_python"
    path.write_text(
        f'#!/bin/bash\nexec {shlex.quote(python)} "$@" < <(sed -u {shlex.quote(lengthen)})\n'
    )
    path.chmod(0o755)
    return path


def wait_for_attempts(folder, process, name, count=1):
    """Until this many attempts at the run have begun to record."""

    def have_begun():
        assert process.poll() is None, "the campaign ended too soon"
        return len(list(folder.glob(f"attempts/{name}*/*/*.mcap"))) >= count

    wait_until(have_begun, 300)


def run(*arguments, **options):
    done = subprocess.run(
        command(*arguments), capture_output=True, text=True, timeout=400, **options
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done


@contextmanager
def started(arguments, **options):
    with subprocess.Popen(arguments, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def listing(folder):
    return json.loads((folder / "campaign.json").read_text())


def finished(folder):
    return sorted(folder.glob("0*"))


def files_of(folders):
    return {
        path: (path.stat().st_ino, path.stat().st_mtime_ns, path.read_bytes())
        for folder in folders
        for path in folder.iterdir()
    }


def assert_complete_exactly_once(folder, count):
    runs = listing(folder)["runs"]
    assert [run["status"] for run in runs] == ["complete"] * count
    sidecars = {path: json.loads(path.read_text()) for path in folder.rglob("metadata.json")}
    complete = sorted(
        p.parent for p, sidecar in sidecars.items() if sidecar["status"] == "complete"
    )
    assert complete == [folder / run["name"] for run in runs]
    for run in runs:
        recorded = Recorded(folder / run["name"])
        recorded.assert_accounted_for()
        assert run["values"].items() <= recorded.sidecar["rig"]["scenario"].items()
        assert run["frames"] == recorded.sidecar["sync"]["frames"] > 0
    return runs
