import shlex
import socket
import sys

from carla_sync.campaign.dask_tasks import check_server
from carla_sync.campaign.jobs import ProbeJob


def probe_with(tmp_path, script):
    python = tmp_path / "python"
    python.write_text(f"#!/bin/sh\n{script}\n")
    python.chmod(0o755)
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        job = ProbeJob(host="127.0.0.1", port=not_listening.getsockname()[1], timeout_s=1)
        return check_server(str(python), job)


def test_the_reason_is_the_jobs_own_whatever_else_is_printed(tmp_path):
    script = f'printf banner; {shlex.quote(sys.executable)} "$@"; echo "Error: unrelated" >&2'
    error = probe_with(tmp_path, script).error
    assert "CARLA" in error and "unrelated" not in error and "banner" not in error


def test_a_process_that_gives_no_reply_is_described_by_its_ending(tmp_path):
    error = probe_with(tmp_path, 'echo "No module named carla_sync" >&2; exit 3').error
    assert error == "Its process ended with code 3: No module named carla_sync"
