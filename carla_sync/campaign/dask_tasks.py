"""Defines the dask tasks, each of which starts a job's process, waits for it and reports how it
ended."""

import json
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import IO

from distributed import Event

from carla_sync.campaign.jobs import ProbeJob, RecordJob, Reply
from carla_sync.recording.manifest import FILE_NAME, RunSummary, read_figures
from carla_sync.results import Result

_POLL_S = 0.25
# For starting Python and connecting.
_PROBE_MARGIN_S = 120.0


class RunOutcome(Result):
    """Describes how one attempt at a run ended."""

    # None if the run failed.
    figures: RunSummary | None = None
    reason: str = ""
    # Relative to the campaign's folder.
    log: str | None = None
    server_problem: str = ""


def check_server(python: str | None, job: ProbeJob) -> Reply:
    """Asks a CARLA server for its maps and vehicles, in a separate process."""

    def wait(process: "subprocess.Popen[bytes]") -> None:
        try:
            process.wait(job.timeout_s + _PROBE_MARGIN_S)
        finally:
            process.kill()

    try:
        with tempfile.TemporaryFile() as log:
            return _run(python, job, log, wait)
    except subprocess.TimeoutExpired:
        return Reply(error=f"The CARLA server at {job.host}:{job.port} hangs; restart it.")
    except OSError as error:
        return Reply(error=f"Cannot start the CARLA client ({error}); check the Python executable.")


def attempt_run(python: str | None, job: RecordJob, stop: Event) -> RunOutcome:
    """Tries once to record a run in a separate process, and checks the server if that fails."""
    if not (job.folder / FILE_NAME).exists():
        return RunOutcome(
            reason=f"A worker cannot see {job.folder}; use a folder that all workers share."
        )

    def wait(process: "subprocess.Popen[bytes]") -> None:
        while process.poll() is None and not stop.is_set():
            with suppress(subprocess.TimeoutExpired):
                process.wait(_POLL_S)

    unique = f"{datetime.now():%Y%m%d_%H%M%S}_{uuid.uuid4().hex[:6]}"
    job = job.model_copy(update={"attempt": unique})
    log_path = job.attempt_folder().with_suffix(".log")
    try:
        log_path.parent.mkdir(parents=True, exist_ok=True)
        with log_path.open("x+b") as log:
            reply = _run(python, job, log, wait)
    except OSError as error:
        return RunOutcome(
            reason=f"Cannot start the run ({error}); check the disk and the Python executable."
        )
    # The reply does not decide: the client can abort after the recording is whole.
    if figures := read_figures(job.folder, job.name):
        return RunOutcome(figures=figures)
    outcome = RunOutcome(reason=reply.error, log=str(log_path.relative_to(job.folder)))
    if job.simulator == "carla" and not stop.is_set():
        probe = ProbeJob(host=job.host, port=job.port, timeout_s=job.rig["scenario"]["timeout_s"])
        outcome.server_problem = check_server(python, probe).error
    return outcome


def _run(
    python: str | None,
    job: ProbeJob | RecordJob,
    log: IO[bytes],
    wait: Callable[["subprocess.Popen[bytes]"], None],
) -> Reply:
    """Runs a job in a new process, and returns its reply. When `wait` returns, the process's
    standard input is closed, which asks it to stop."""
    # In a session of its own, a run outlives a killed campaign long enough to restore its server.
    with tempfile.TemporaryFile() as output:
        with subprocess.Popen(
            [python or sys.executable, "-m", "carla_sync.campaign"],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=log,
            start_new_session=True,
        ) as process:
            assert process.stdin
            with suppress(BrokenPipeError):
                process.stdin.write(json.dumps(job.document()).encode() + b"\n")
            wait(process)
        # A wrapper script around Python may have printed before it.
        with suppress(ValueError):
            return Reply.model_validate_json(_last_line(output))
    code, last_line = process.returncode, _last_line(log)[:300]
    ending = f"was killed by signal {-code}" if code < 0 else f"ended with code {code}"
    return Reply(error=f"Its process {ending}{': ' + last_line if last_line else '.'}")


def _last_line(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace").strip().rpartition("\n")[2]
