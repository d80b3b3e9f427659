"""Finds the files that make up a bag, and opens each as what its first bytes say it is."""

import re
import shutil
import tempfile
from collections import OrderedDict
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

import yaml
import zstandard

from carla_sync.bags import mcap_file, ros1_file, sqlite_file
from carla_sync.bags.storage import Storage, TopicMetadata
from carla_sync.errors import BadInputError, CarlaSyncError

ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_SUFFIXES = (".mcap", ".db3", ".bag", ".mcap.zstd", ".db3.zstd", ".bag.active")
# A frame can straddle two files.
_OPEN_AT_ONCE = 3


class NotABagError(BadInputError):
    pass


@dataclass
class BagFiles:
    paths: list[Path]
    # What metadata.yaml promises, where there is one.
    connections: list[TopicMetadata] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)


def list_parts(path: Path) -> BagFiles:
    if not path.exists():
        raise BadInputError(f"{path} does not exist; give a bag file or a rosbag2 folder.")
    if path.name == "metadata.yaml":
        path = path.parent
    if not path.is_dir():
        return BagFiles([path])
    listing = _read_metadata(path)
    if not listing.paths:
        listing = BagFiles(storage_files(path))
    if not listing.paths:
        raise BadInputError(f"{path} holds no .mcap, .db3 or .bag file; give the bag's own folder.")
    return listing


def storage_files(folder: Path) -> list[Path]:
    names = {entry.name for entry in folder.iterdir() if entry.name.endswith(_SUFFIXES)}
    # `ros2 bag play` leaves a decompressed copy beside each compressed file.
    kept = [name for name in names if f"{name}.zstd" not in names and name[0] != "."]
    return [folder / name for name in sorted(kept, key=_natural_order)]


def _read_metadata(folder: Path) -> BagFiles:
    """The storage files describe themselves, so metadata that cannot be read is no loss."""
    try:
        content = yaml.load((folder / "metadata.yaml").read_bytes(), yaml.BaseLoader)
        information = content["rosbag2_bagfile_information"]
        # Old versions put the folder's name, which may have changed since, before each file.
        paths = [folder / Path(name).name for name in information["relative_file_paths"]]
        topics = [entry["topic_metadata"] for entry in information["topics_with_message_count"]]
        connections = [
            TopicMetadata(t["name"], t["type"], t["serialization_format"]) for t in topics
        ]
    except (OSError, yaml.YAMLError, KeyError, TypeError):
        return BagFiles([])
    paths = [
        path if path.exists() else path.with_name(path.name.removesuffix(".zstd")) for path in paths
    ]
    missing = [path.name for path in paths if not path.exists()]
    return BagFiles([path for path in paths if path.exists()], connections, missing)


def _natural_order(name: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


class OpenParts:
    """Keeps only a few files open, so a long compressed bag needs little scratch space."""

    def __init__(self, paths: list[Path]) -> None:
        self._paths = paths
        self._open: OrderedDict[int, tuple[Storage, ExitStack]] = OrderedDict()

    def __getitem__(self, number: int) -> Storage:
        if number not in self._open:
            if len(self._open) == _OPEN_AT_ONCE:
                self._open.popitem(last=False)[1][1].close()
            with ExitStack() as held:
                storage = held.enter_context(closing(_open(self._paths[number], held)))
                self._open[number] = storage, held.pop_all()
        self._open.move_to_end(number)
        return self._open[number][0]

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1][1].close()


def _open(source: Path, held: ExitStack) -> Storage:
    path = _decompressed(source, held) if _start_of(source).startswith(ZSTD_MAGIC) else source
    start = _start_of(path)
    if start.startswith(mcap_file.MAGIC):
        return mcap_file.McapFile(path)
    if start.startswith(ros1_file.MAGIC):
        return ros1_file.Ros1File(path)
    if not start.startswith(sqlite_file.MAGIC):
        raise NotABagError(f"{source} is not a bag; give a ROS 1 .bag, an .mcap or a .db3 file.")
    log = path.with_name(f"{path.name}-wal")
    has_log = log.exists() and log.stat().st_size > 0
    if has_log:
        scratch = _scratch(source, path.stat().st_size + 2 * log.stat().st_size, held)
        shutil.copyfile(log, scratch / log.name)
        path = shutil.copyfile(path, scratch / path.name)
    return sqlite_file.SqliteFile(path, is_private_copy=has_log)


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(32)


def _decompressed(source: Path, held: ExitStack) -> Path:
    stated_bytes = 0
    with suppress(zstandard.ZstdError):
        stated_bytes = zstandard.frame_content_size(_start_of(source))
    path = _scratch(source, max(stated_bytes, source.stat().st_size), held) / "decompressed"
    try:
        # The storage reader then finds, and reports, where a damaged file's data ends.
        with source.open("rb") as stored, path.open("wb") as plain, suppress(zstandard.ZstdError):
            zstandard.ZstdDecompressor().copy_stream(stored, plain)
    except OSError as error:
        raise CarlaSyncError(
            f"Cannot decompress {source} into {path.parent.parent} ({error.strerror}); set TMPDIR "
            "to a folder with more room."
        ) from None
    return path


def _scratch(source: Path, needed_bytes: int, held: ExitStack) -> Path:
    folder = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="carla_sync_")))
    if needed_bytes > (free_bytes := shutil.disk_usage(folder).free):
        raise CarlaSyncError(
            f"Reading {source} needs {needed_bytes / 1e9:.3g} GB of scratch space and "
            f"{folder.parent} has {free_bytes / 1e9:.3g} GB; set TMPDIR to a folder with more room."
        )
    return folder
