"""Reports the data that a source has lost or left out."""

from collections.abc import Iterator

from carla_sync.dataset.sources.bag_frames import BagFrames
from carla_sync.dataset.sources.folder_frames import FolderFrames
from carla_sync.dataset.sources.frames import AlignedFrames
from carla_sync.files.text import counted
from carla_sync.recording.sidecar import CUT_OFF, NEVER_ARRIVED, NOT_STORED, Sidecar


def losses_of(frames: AlignedFrames) -> Iterator[str]:
    """Yields a sentence for each kind of data that a bag or folder is missing, such as a damaged
    file or lost messages, and for each of its warnings. An unpacked folder also reports what its
    bag was missing."""
    yield from (note.sentence for note in frames.warnings)
    if isinstance(frames, FolderFrames) and frames.summary:
        yield from frames.summary.warnings
    if isinstance(frames, BagFrames) and frames.catalogue.sidecar:
        yield from _of_the_run(frames, frames.catalogue.sidecar)


def _of_the_run(frames: BagFrames, sidecar: Sidecar) -> Iterator[str]:
    if sidecar.status == "recording":
        yield "The recording is cut off, or still running; once it stops, run `carla-sync recover`."
    elif sidecar.status == "failed":
        yield f"The recording failed: {sidecar.reason}"
    bag, lost = frames.bag, 0
    for topic, account in sidecar.topics.items():
        lost += sum(account.left_out.get(why, 0) for why in (CUT_OFF, NEVER_ARRIVED, NOT_STORED))
        if bag.path.is_dir():  # one file of a recording holds less by choice
            stored = bag.topics.get(topic)
            lost += max(account.kept - (0 if stored is None else len(stored) + stored.unread), 0)
    if lost:
        yield f"The recording is missing {counted(lost, 'message')} that it should hold."
