"""Opens a source: a bag, an unpacked folder, or a plain folder of images."""

from pathlib import Path

from carla_sync.bags.bag import Bag
from carla_sync.dataset.matching_options import Matching
from carla_sync.dataset.sources.bag_frames import BagFrames
from carla_sync.dataset.sources.folder_frames import FolderFrames, is_unpacked_folder, loose_images
from carla_sync.dataset.sources.frames import AlignedFrames, Needs
from carla_sync.files.output import require_finished
from carla_sync.runtime import Progress


def open_frames(
    path: Path,
    matching: Matching | None = None,
    needs: Needs | None = None,
    on_progress: Progress = lambda _: None,
) -> AlignedFrames:
    """Opens a bag or a folder as aligned frames. With `needs`, such as `{Role.COLOUR: "front",
    Role.LIDAR: None}`, a frame has only those sensors, which `chosen` then holds by role."""
    matching = matching or Matching()
    if path.is_dir():
        require_finished(path)
    if is_unpacked_folder(path) or loose_images(path):
        return FolderFrames(path, needs, matching)
    bag = Bag(path, on_progress, matching.window)
    try:
        return BagFrames(bag, matching, needs)
    except BaseException:
        bag.close()
        raise
