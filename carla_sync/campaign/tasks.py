"""What a dask worker does: it starts a process, waits for it, and says how it ended."""

import json
import subprocess
import sys
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from distributed import Event

from carla_sync.campaign.folder import ATTEMPTS, FILE_NAME, read_figures

_POLL_S = 0.25
# For starting Python and connecting.
_PROBE_MARGIN_S = 120.0


@dataclass(frozen=True)
class Health:
    # Empty if the server can be used.
    problem: str = ""
    # By scenario key, the values that the server has.
    offers: dict[str, list[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    # None if the run failed.
    figures: dict[str, Any] | None
    reason: str = ""
    # Relative to the campaign's folder.
    log: str | None = None
    server_problem: str = ""


def check_server(python: str | None, host: str, port: int, timeout_s: float) -> Health:
    command = [*_program(python, "probe"), host, str(port), str(timeout_s)]
    try:
        done = subprocess.run(
            command,
            capture_output=True,
            timeout=timeout_s + _PROBE_MARGIN_S,
            start_new_session=True,
        )
        if done.returncode:
            return Health(_reason(done.stderr, done.returncode))
        return Health(offers=json.loads(done.stdout.strip().rpartition(b"\n")[2]))
    except subprocess.TimeoutExpired:
        return Health(f"The CARLA server at {host}:{port} hangs; restart it.")
    except (OSError, ValueError) as error:
        return Health(f"Cannot ask the server with {command[0]} ({error}); check --python.")


def attempt_run(python: str | None, job: dict[str, Any], stop: Event) -> Outcome:
    folder = Path(job["folder"])
    if not (folder / FILE_NAME).exists():
        return Outcome(None, f"A worker cannot see {folder}; use a folder that all workers share.")
    unique = f"{datetime.now():%Y%m%d_%H%M%S}_{uuid.uuid4().hex[:6]}"
    attempt = folder / ATTEMPTS / job["name"] / unique
    log = attempt.with_suffix(".log")
    try:
        attempt.parent.mkdir(parents=True, exist_ok=True)
        code = _supervise(_program(python, "record"), job | {"attempt": str(attempt)}, log, stop)
        reason = _reason(log.read_bytes(), code)
    except OSError as error:
        return Outcome(None, f"Cannot start the run ({error}); check the disk and --python.")
    # The exit code does not decide: the client can abort after the recording is whole.
    if figures := read_figures(folder, job["name"]):
        return Outcome(figures)
    health = Health()
    if job["simulator"] == "carla" and not stop.is_set():
        health = check_server(python, job["host"], job["port"], job["rig"]["scenario"]["timeout_s"])
    return Outcome(None, reason, str(log.relative_to(folder)), health.problem)


def _program(python: str | None, module: str) -> list[str]:
    return [python or sys.executable, "-m", f"carla_sync.campaign.{module}"]


def _supervise(command: list[str], job: dict[str, Any], log: Path, stop: Event) -> int:
    # In a session of its own, a run outlives a killed campaign long enough to restore its server.
    with (
        log.open("xb") as output,
        subprocess.Popen(
            command,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,
        ) as process,
    ):
        assert process.stdin
        with suppress(BrokenPipeError):
            process.stdin.write(json.dumps(job).encode() + b"\n")
        while process.poll() is None and not stop.is_set():
            with suppress(subprocess.TimeoutExpired):
                process.wait(_POLL_S)
    return process.returncode


def _reason(output: bytes, code: int) -> str:
    lines = output.decode(errors="replace").strip().splitlines()
    if errors := [line.removeprefix("Error: ") for line in lines if line.startswith("Error: ")]:
        return errors[-1]
    ending = f"was killed by signal {-code}" if code < 0 else f"ended with code {code}"
    return f"Its process {ending}{': ' + lines[-1][:300] if lines else '.'}"
