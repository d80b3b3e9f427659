"""Runs jobs on the official client, in the Python that `.ci/with-carla` installed."""

import itertools
import json
import os
import subprocess
from pathlib import Path
from typing import NamedTuple

from simulation.carla.server import town
from support.rigs import KINDS, sensor, write_rig

PYTHON = os.environ.get("CARLA_SYNC_CLIENT_PYTHON")
CLIENTS = os.environ.get("CARLA_SYNC_CLIENTS")
_LIMIT_S = 120


class Result(NamedTuple):
    code: int
    stdout: str
    stderr: str


class Clients:
    """One host process per client release, started when first needed. One job runs at a time."""

    def __init__(self, folder):
        self._folder = folder
        self._hosts = {}
        self._numbers = itertools.count()

    def run(self, release, arguments=(), *, code="", meanwhile=None):
        """Runs `code`, then `carla-sync` if there are arguments. `meanwhile` gets the pid."""
        host, number = self._host(release), next(self._numbers)
        logs = {name: self._folder / f"{number}.{name}" for name in ("stdout", "stderr")}
        job = {"arguments": list(map(str, arguments)), "code": code, "limit_s": _LIMIT_S, **logs}
        print(json.dumps(job, default=str), file=host.stdin, flush=True)
        pid = int(host.stdout.readline())
        try:
            if meanwhile:
                meanwhile(pid)
        finally:
            exit_code = int(host.stdout.readline())
        return Result(exit_code, *(path.read_text() for path in logs.values()))

    def close(self):
        for host in self._hosts.values():
            host.communicate(timeout=_LIMIT_S)

    def _host(self, release):
        if release not in self._hosts:
            # The client keeps files from the server in the home folder.
            places = {"HOME": self._folder, "PYTHONPATH": Path(CLIENTS, release)}
            rig = write_rig(self._folder / "warm_up.yaml", *map(sensor, KINDS), duration=0.1)
            (road_map := self._folder / "warm_up.xodr").write_text(town.opendrive())
            self._hosts[release] = subprocess.Popen(
                [PYTHON, Path(__file__).with_name("host.py"), rig, road_map],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                cwd=self._folder,
                env=os.environ | {name: str(path) for name, path in places.items()},
            )
        return self._hosts[release]
