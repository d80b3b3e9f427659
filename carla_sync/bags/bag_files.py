"""Finds the files that make up a bag, and opens each in the format that its first bytes show."""

import os
import re
import shutil
import tempfile
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml
import zstandard

from carla_sync.bags import mcap_file, ros1_file, sqlite_file
from carla_sync.bags.decompression import MAX_EXPANDED_BYTES, ZSTD_MAGIC
from carla_sync.bags.storage import Storage, TopicMetadata, message_encoding
from carla_sync.errors import BadInputError, CarlaSyncError
from carla_sync.files.other_inputs import refuse_other_input
from carla_sync.files.output import NO_ROOM, require_finished

_SUFFIXES = (".mcap", ".db3", ".bag", ".mcap.zstd", ".db3.zstd", ".bag.active")
_ENDING = r"(?P<suffix>\.mcap|\.db3|\.bag)(?:\.zstd|\.active)?"
_NUMBER = r"(?P<number>0|[1-9]\d{0,5})"
# A star stands for the date, which differs from one split to the next.
_LYRICAL_DATE = r"(?:\d{4}_\d\d_\d\d-\d\d_\d\d_\d\d|\*)"
_ROS1_DATE = r"\d{4}(?:-\d\d){5}"
# These match split files as rosbag2 names them since Lyrical, as `rosbag record` does, and as all
# other recorders do.
_LYRICAL_SPLIT = re.compile(f"{_NUMBER}_(?P<name>.*)_{_LYRICAL_DATE}{_ENDING}", re.DOTALL)
_ROS1_SPLIT = re.compile(f"(?P<name>.*){_ROS1_DATE}_{_NUMBER}{_ENDING}", re.DOTALL)
_SPLIT = re.compile(f"(?P<name>.*)_{_NUMBER}{_ENDING}", re.DOTALL)
# The largest compression ratio accepted for a whole file. Segmentation images alone compress about
# 300 times.
MAX_EXPANSION = 2000
# A frame can straddle two files, so two more are kept open than were recorded side by side.
_SPARE_OPEN_FILES = 2
_MOST_OPEN_FILES = 128
# The open files share this much memory for their decompressed chunks.
_CACHE_BYTES = 144 << 20
_BAD_METADATA = (
    OSError,
    yaml.YAMLError,
    AttributeError,
    KeyError,
    TypeError,
    ValueError,
    RecursionError,
)


class NotABagError(BadInputError):
    """Reports that a file is empty or is in none of the bag formats."""


@dataclass
class BagFiles:
    """Lists the storage files of a bag, and how they differ from what metadata.yaml says."""

    paths: list[Path]
    # The topics that metadata.yaml lists, if there is one.
    connections: list[TopicMetadata] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    unlisted: list[Path] = field(default_factory=list)
    has_metadata: bool = False

    def series_of(self, path: Path) -> str:
        """Returns the name of the file's series, which is the set of split files that one recorder
        wrote. One recorder's files follow each other, while those of two recorders may overlap."""
        if self.has_metadata:
            return ""
        series = split_of(path.name)[0]
        return path.name if series in self._reused_names else series

    @cached_property
    def _reused_names(self) -> set[str]:
        """Returns the file name patterns that belong to more than one recording. That shows when
        two files differ only in the date in their names, and have the same split number."""
        counts = Counter(split_of(path.name) for path in self.paths)
        return {series for (series, _), count in counts.items() if count > 1 and "*" in series}

    def losses(self) -> list[str]:
        """Returns a sentence for each file of the bag that is missing, or present but unlisted."""
        where = (
            "listed in metadata.yaml" if self.has_metadata else "one of this bag's numbered files,"
        )
        series = {split_of(path.name)[0] for path in self.paths}
        further = [path.name for path in self.unlisted if split_of(path.name)[0] in series]
        return [
            *(f"{name} is {where} but absent" for name in self.missing),
            *(f"{name} is not listed in metadata.yaml, and was not read" for name in further),
        ]


def split_of(name: str) -> tuple[str, int]:
    """Returns the pattern of a file's series and its number there, such as `data_{}.mcap` and 2.
    A name with no number gives that name and -1."""
    if found := _LYRICAL_SPLIT.fullmatch(name):
        return f"{{}}_{found['name']}_*{found['suffix']}", int(found["number"])
    if found := _SPLIT.fullmatch(name):
        return f"{found['name']}_{{}}{found['suffix']}", int(found["number"])
    return name, -1


def absent_splits(paths: Iterable[Path]) -> list[str]:
    """Returns the names of the split files that are missing from each numbered series. A series
    with sparse numbers is skipped, because those are probably dates."""
    numbers = defaultdict(set)
    for path in paths:
        series, number = split_of(path.name)
        if dated := _ROS1_SPLIT.fullmatch(path.name):
            series = f"{dated['name']}*_{{}}{dated['suffix']}"
        numbers[series].add(number)
    return [
        str(number).join(series.split("{}", 1) if series[:2] == "{}" else series.rsplit("{}", 1))
        for series, found in numbers.items()
        if max(found) - min(found) < 2 * len(found)
        for number in range(min(found), max(found))
        if number not in found
    ]


def list_parts(path: Path) -> BagFiles:
    """Returns the storage files of the bag at a path, or raises an error if it is not a bag."""
    if not path.exists():
        raise BadInputError(f"{path} does not exist; give a bag file or a rosbag2 folder.")
    if path.name == "metadata.yaml":
        path = path.parent
    if not path.is_dir():
        refuse_other_input(path, "a bag")
        return BagFiles([path])
    require_finished(path)
    listing = _listed_files(path)
    present = storage_files(path)
    if listing.paths:
        listed = {split_of(file.name.removesuffix(".zstd")) for file in listing.paths}
        listing.unlisted = [
            file for file in present if split_of(file.name.removesuffix(".zstd")) not in listed
        ]
    else:
        listing = BagFiles(present, missing=absent_splits(present))
    if not listing.paths:
        refuse_other_input(path, "a bag")
        raise BadInputError(f"{path} holds no .mcap, .db3 or .bag file; give the bag's own folder.")
    return listing


def storage_files(folder: Path) -> list[Path]:
    """Returns the bag files in a folder, sorted by series and split number."""
    names = {entry.name for entry in folder.iterdir() if entry.name.endswith(_SUFFIXES)}
    # `ros2 bag play` leaves a decompressed copy beside each compressed file.
    kept = [name for name in names if f"{name}.zstd" not in names and name[0] != "."]
    return [folder / name for name in sorted(kept, key=_natural_order)]


def read_metadata(folder: Path, loader: Any = yaml.SafeLoader) -> dict[str, Any] | None:
    """Returns the content of rosbag2's metadata.yaml, or None if it is absent, damaged or cut off.
    That is no loss, because the storage files describe themselves."""
    try:
        content = yaml.load((folder / "metadata.yaml").read_bytes(), loader)
        information: dict[str, Any] = content["rosbag2_bagfile_information"]
        if not information.keys() >= {"relative_file_paths", "topics_with_message_count"}:
            return None
        # Since version 5 a list of `files` follows the paths, so a file that ends in them was cut.
        is_cut = int(information["version"]) >= 5 and "files" not in information
        return None if is_cut and [*information][-1] == "relative_file_paths" else information
    except _BAD_METADATA:
        return None


def _listed_files(folder: Path) -> BagFiles:
    # This loader leaves every value as text, even a topic that is named like a number.
    information = read_metadata(folder, yaml.BaseLoader) or {}
    try:
        # Old versions put the folder's name, which may have changed since, before each file.
        paths = [folder / Path(name).name for name in information["relative_file_paths"]]
        topics = [entry["topic_metadata"] for entry in information["topics_with_message_count"]]
        connections = list(map(_listed_topic, topics))
    except _BAD_METADATA:
        return BagFiles([])
    paths = [
        path if path.exists() else path.with_name(path.name.removesuffix(".zstd")) for path in paths
    ]
    missing = [path.name for path in paths if not path.exists()]
    present = list(dict.fromkeys(path for path in paths if path.exists()))
    return BagFiles(present, connections, missing, has_metadata=True)


def _listed_topic(entry: dict[str, Any]) -> TopicMetadata:
    qos = entry.get("offered_qos_profiles") or ""
    if not isinstance(qos, str):  # since version 9; its numbers must not stay text
        qos = yaml.safe_dump(qos).replace("'", "")
    encoding = message_encoding(entry["serialization_format"], entry["type"])
    type_hash = str(entry.get("type_description_hash", ""))
    return TopicMetadata(entry["name"], entry["type"], encoding, qos=qos, type_hash=type_hash)


def _natural_order(name: str) -> tuple[list[str], int]:
    series, number = split_of(name)
    parts = re.split(r"(\d+)", series)
    return [part.zfill(20) if part.isdigit() else part for part in parts], number


class OpenParts:
    """Opens a bag's files on demand. It keeps only a few open, so that a long compressed bag needs
    little scratch space."""

    def __init__(self, paths: list[Path]) -> None:
        self._paths = paths
        self._open: OrderedDict[int, Storage] = OrderedDict()
        self._most_open = 1 + _SPARE_OPEN_FILES

    def expect_concurrent_files(self, count: int) -> None:
        """Raises the limit on open files, so that `count` files that were recorded at the same time
        can be read alternately without being reopened."""
        self._most_open = min(max(count, 1) + _SPARE_OPEN_FILES, _MOST_OPEN_FILES)
        for storage in self._open.values():
            storage.cache_bytes = _CACHE_BYTES // self._most_open

    def __getitem__(self, number: int) -> Storage:
        if number not in self._open:
            if len(self._open) >= self._most_open:
                self._open.popitem(last=False)[1].close()
            # An open scratch file stays readable after it is deleted, so deleting it at once leaves
            # nothing behind even if the process is killed.
            with ExitStack() as scratch_folders:
                self._open[number] = _open(self._paths[number], scratch_folders)
            self._open[number].cache_bytes = _CACHE_BYTES // self._most_open
        self._open.move_to_end(number)
        return self._open[number]

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()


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
    whole_bytes = sqlite_file.whole_pages_bytes(path)
    if (has_log or whole_bytes < path.stat().st_size) and path == source:
        log_bytes = log.stat().st_size if has_log else 0
        scratch = _scratch(source, whole_bytes + 2 * log_bytes, held)
        if has_log:
            shutil.copyfile(log, scratch / log.name)
        path = shutil.copyfile(path, scratch / path.name)
    if path != source:
        os.truncate(path, whole_bytes)
    return sqlite_file.SqliteFile(path, has_log=has_log)


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(32)


def _decompressed(source: Path, held: ExitStack) -> Path:
    stated_bytes = 0
    with suppress(zstandard.ZstdError):
        stated_bytes = zstandard.frame_content_size(_start_of(source))
    stored_bytes = source.stat().st_size
    most_bytes = max(MAX_EXPANDED_BYTES, MAX_EXPANSION * stored_bytes)
    too_large = BadInputError(
        f"{source} expands past the limit of {MAX_EXPANSION:,} times its size; if it is real "
        "data, run `zstd -d` on it first."
    )
    if stated_bytes > most_bytes:
        raise too_large
    path = _scratch(source, max(stated_bytes, stored_bytes), held) / "decompressed"
    # The storage reader then finds, and reports, where a damaged file's data ends.
    with source.open("rb") as stored, path.open("wb") as plain, suppress(zstandard.ZstdError):
        reader = zstandard.ZstdDecompressor().stream_reader(stored, read_across_frames=True)
        while piece := reader.read(zstandard.DECOMPRESSION_RECOMMENDED_OUTPUT_SIZE):
            if plain.tell() + len(piece) > most_bytes:
                raise too_large
            plain.write(piece)
    return path


def reading_error(path: Path, error: OSError) -> CarlaSyncError:
    """Turns an OSError from reading a bag into an error for the user. Reading writes nothing but
    scratch files, so a full disk is reported as a lack of scratch space."""
    if error.errno in NO_ROOM:
        return CarlaSyncError(
            f"Reading {path} needs scratch space in {tempfile.gettempdir()} ({error.strerror}); "
            "set TMPDIR to a folder with more room."
        )
    return BadInputError(f"Cannot read {path}: {error.strerror}.")


def _scratch(source: Path, needed_bytes: int, held: ExitStack) -> Path:
    """Creates a temporary folder, and raises an error if its disk has too little room."""
    made = tempfile.TemporaryDirectory(prefix="carla_sync_", ignore_cleanup_errors=True)
    folder = Path(held.enter_context(made))
    if needed_bytes > (free_bytes := shutil.disk_usage(folder).free):
        raise CarlaSyncError(
            f"Reading {source} needs {needed_bytes / 1e9:.3g} GB of scratch space and "
            f"{folder.parent} has {free_bytes / 1e9:.3g} GB; set TMPDIR to a folder with more room."
        )
    return folder
