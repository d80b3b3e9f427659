"""Repeats a short run into FOLDER with STORAGE until the disk is full."""

import sys
from contextlib import suppress
from itertools import count
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2]))
from carla_sync.errors import CarlaSyncError
from support.storages import short_run, start_recording

_, sent, report = short_run()
recording = start_recording(Path(sys.argv[1]), sys.argv[2], compression="none")
with suppress(CarlaSyncError):
    for shift_ns in count(0, 2 * 10**9):
        for message in sent:
            recording.add(message._replace(stamp_ns=message.stamp_ns + shift_ns))
recording.close(report)
