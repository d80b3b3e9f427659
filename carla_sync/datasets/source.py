"""Opens a SOURCE: a bag, or an unpacked folder."""

from pathlib import Path

from carla_sync.bags.reading.bag import Bag
from carla_sync.datasets.bag_frames import BagFrames
from carla_sync.datasets.folder_frames import FolderFrames, is_unpacked_folder
from carla_sync.datasets.frames import AlignedFrames
from carla_sync.datasets.selection import Matching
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
