"""Running the product as users do."""

import multiprocessing
import resource
import subprocess
import sys
import time
from pathlib import Path

import pytest


def command(*arguments):
    return [sys.executable, "-m", "carla_sync", *map(str, arguments)]


def run_command(*arguments):
    done = subprocess.run(command(*arguments), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def in_a_child(work, timeout_s=120):
    """Its exit code. A fork has nothing to import, so it starts at once."""
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(timeout_s)
    code = child.exitcode
    child.kill()
    return code


def cap_memory(further_bytes):
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + further_bytes,) * 2)


def wait_until(condition, timeout_s=90):
    """Looks less often as the wait goes on, so that a long one leaves the processor to others."""
    began_s = time.monotonic()
    while not condition():
        waited_s = time.monotonic() - began_s
        assert waited_s < timeout_s, "timed out"
        time.sleep(min(0.01 + waited_s / 50, 0.05))


def wait_for_data(folder, process, size_bytes=300_000):
    def has_data():
        assert process.poll() is None, "the run ended too soon"
        return sum(path.stat().st_size for path in folder.glob("*.mcap")) > size_bytes

    wait_until(has_data)


def with_small_disk(mount_point, size, arguments, keep=None):
    """Runs a command with a private file system of this size, and copies what it left."""
    isolate = ["unshare", "--mount", "--map-root-user"]
    mount_point.mkdir(exist_ok=True)
    if subprocess.run([*isolate, "mount", "-t", "tmpfs", "none", mount_point]).returncode:
        pytest.skip("mount namespaces are not allowed here")
    script = (
        'at=$1 keep=$3; mount -t tmpfs -o "size=$2" none "$at" || exit; shift 3; "$@"; code=$?; '
        '[ -z "$keep" ] || cp -r "$at" "$keep"; exit $code'
    )
    return subprocess.run(
        [*isolate, "sh", "-c", script, "sh", mount_point, size, keep or "", *arguments],
        capture_output=True,
        text=True,
        timeout=180,
    )


def in_forks(work, dataset):
    """Runs `work(dataset, seed)` in two forked processes and in this one at the same time."""
    fork = multiprocessing.get_context("fork")
    workers = [fork.Process(target=work, args=(dataset, seed), daemon=True) for seed in (1, 2)]
    for worker in workers:
        worker.start()
    work(dataset, 0)
    for worker in workers:
        worker.join(60)
    assert [worker.exitcode for worker in workers] == [0, 0]
