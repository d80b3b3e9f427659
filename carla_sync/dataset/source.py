"""Opens a SOURCE: a bag, or an unpacked folder."""

from pathlib import Path

from carla_sync.bags.bag import Bag
from carla_sync.dataset.bag_frames import BagFrames
from carla_sync.dataset.folder_frames import FolderFrames, is_unpacked_folder
from carla_sync.dataset.frames import AlignedFrames
from carla_sync.dataset.selection import Matching
from carla_sync.errors import BadInputError


def open_frames(path: Path, matching: Matching | None = None) -> AlignedFrames:
    """`matching` applies to a bag; a folder's frames are already matched."""
    if is_unpacked_folder(path):
        return FolderFrames(path)
    bag = Bag(path)
    try:
        return BagFrames(bag, matching or Matching())
    except BaseException:
        bag.close()
        raise


def refuse_matching_a_folder(path: Path, matching: Matching) -> None:
    if is_unpacked_folder(path) and matching != Matching():
        raise BadInputError(
            f"{path} is already matched; leave out the matching options, or give them with the bag."
        )


def source_warnings(frames: AlignedFrames) -> list[str]:
    if not isinstance(frames, BagFrames):
        return frames.warnings() if isinstance(frames, FolderFrames) else []
    return [*(f"{loss}." for loss in frames.bag.losses), *frames.alignment.warnings]
