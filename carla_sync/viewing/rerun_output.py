"""Writes a bag or a folder to a Rerun file, or opens a Rerun viewer and streams it there."""

import os
import subprocess
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import IO

from carla_sync.errors import BadInputError, CarlaSyncError, Option
from carla_sync.files.output import new_file_draft
from carla_sync.runtime import Progress, install_command
from carla_sync.viewing.snapshots import Snapshots

try:
    import rerun as rr
    import rerun_cli

    from carla_sync.viewing.rerun_scene import Scene
except ImportError as error:
    raise BadInputError(
        f"Rerun cannot be loaded ({error}); run {install_command('view')}, or write a video."
    ) from None

_APPLICATION = "carla_sync"
_PIPE_BYTES, _FRAMES_PER_FLUSH = 1 << 16, 5
# The data arrives on standard input. The viewer opens a port all the same, and with `auto` it
# never hands the data to another viewer that has the usual one.
_VIEWER_OPTIONS = (
    *("--bind", "127.0.0.1", "--port", "auto"),
    *("--memory-limit", "50%", "--hide-welcome-screen", "-"),
)
_VIEWER_FAILED = CarlaSyncError(
    "Rerun's viewer failed. On a machine with no display, write a file instead.",
    Option("save"),
    Option("video"),
)


def save_for_rerun(source: Snapshots, path: Path, on_progress: Progress = lambda _: None) -> None:
    with new_file_draft(path) as draft, draft.open("wb") as file:
        _stream([source], file, on_progress)


@contextmanager
def rerun_viewer(
    sources: Iterator[Snapshots], on_progress: Progress = lambda _: None
) -> Iterator[None]:
    """Opens a Rerun viewer, and streams each of `sources` to it in turn. They share one Rerun
    recording, so a later source's frame replaces an earlier source's frame of the same time. The
    `with` block ends when the window is closed."""
    sources = chain([next(sources)], sources)  # bad input should not open a window
    program = os.environ.get("RERUN_CLI_PATH") or Path(rerun_cli.__file__).with_name("rerun")
    # Only a settings file turns Rerun's analytics off. A temporary one leaves the user's own
    # unchanged.
    with tempfile.TemporaryDirectory(prefix="carla_sync_") as settings:
        environment = os.environ | {"XDG_CONFIG_HOME": settings}
        environment.pop("FORCE_RERUN_ANALYTICS", None)
        opt_out = [program, "analytics", "disable"]
        if subprocess.run(opt_out, env=environment, capture_output=True).returncode:
            raise CarlaSyncError(
                f"{program} failed to turn off its usage analytics; install Rerun again."
            )
        command = [program, *_VIEWER_OPTIONS]
        with subprocess.Popen(command, stdin=subprocess.PIPE, env=environment) as viewer:
            assert viewer.stdin
            try:
                with suppress(BrokenPipeError), viewer.stdin:  # the window may be closed early
                    _stream(sources, viewer.stdin, on_progress)
                if viewer.poll():
                    raise _VIEWER_FAILED
                yield
                if viewer.wait():
                    raise _VIEWER_FAILED
            except BaseException:
                viewer.terminate()
                raise


def _stream(sources: Iterable[Snapshots], target: IO[bytes], on_progress: Progress) -> None:
    """Writes the sources to `target` as one Rerun recording, or raises OSError if it cannot. Rerun
    waits for ever after a failed write, so it writes only to a pipe of ours, which is read to its
    end whatever happens."""
    read_end, write_end = os.pipe()
    failures: list[OSError] = []

    def pass_on() -> None:
        with os.fdopen(read_end, "rb", buffering=0) as pipe:
            while data := pipe.read(_PIPE_BYTES):
                if not failures:
                    try:
                        target.write(data)
                        target.flush()
                    except OSError as error:
                        failures.append(error)

    copier = threading.Thread(target=pass_on, daemon=True)
    copier.start()
    recording = rr.RecordingStream(_APPLICATION)
    try:
        recording.save(f"/dev/fd/{write_end}")
        for number, source in enumerate(sources):
            scene = Scene(recording, source)
            if number == 0:  # by the next, the user may have changed the layout
                recording.send_blueprint(scene.layout())
            for snapshot in source.read(on_progress):
                scene.log(snapshot)
                if snapshot.index % _FRAMES_PER_FLUSH == 0:
                    recording.flush()  # waiting here keeps a slow reader from filling our memory
                if failures:
                    raise failures[0]
    finally:
        recording.disconnect()
        os.close(write_end)
        copier.join()
    if failures:
        raise failures[0]
