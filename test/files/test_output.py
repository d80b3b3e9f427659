import errno
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from threading import Barrier

import pytest

from carla_sync.errors import BadInputError, CarlaSyncError, Option
from carla_sync.files.output import new_file, new_folder, require_finished, write_new

KILLED = """
import os, pathlib, sys
from carla_sync.files.output import new_folder, write_new
with new_folder(pathlib.Path(sys.argv[1])) as draft:
    write_new(draft / "image" / "old.png", b"old")
    os.kill(os.getpid(), 9)
"""


def tree(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def test_a_folder_is_refused_by_readers_until_it_is_whole(tmp_path):
    with new_folder(tmp_path / "a" / "out") as draft:
        write_new(draft / "image" / "0.png", b"0")
        with pytest.raises(BadInputError, match="unfinished"):
            require_finished(tmp_path / "a" / "out")
    require_finished(tmp_path / "a" / "out")
    assert tree(tmp_path / "a" / "out") == ["image", "image/0.png"]


@pytest.mark.parametrize("existed", [False, True])
def test_a_failure_leaves_things_as_they_were(tmp_path, existed):
    if existed:
        (tmp_path / "out").mkdir()
    with pytest.raises(KeyboardInterrupt), new_folder(tmp_path / "out") as draft:
        write_new(draft / "0.png", b"0")
        raise KeyboardInterrupt
    assert tree(tmp_path) == (["out"] if existed else [])


def test_a_killed_command_can_be_repeated(tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path]).returncode == -9
    with pytest.raises(BadInputError, match="unfinished"):
        require_finished(tmp_path)
    with new_folder(tmp_path) as draft:
        write_new(draft / "new.png", b"new")
    assert tree(tmp_path) == ["new.png"]


def test_what_a_user_put_beside_a_draft_is_never_removed(tmp_path):
    (tmp_path / ".draft").mkdir()
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(BadInputError, match="never overwritten"), new_folder(tmp_path):
        pass
    assert tree(tmp_path) == [".draft", "notes.txt"]


def test_a_second_writer_is_told_so_and_harms_nothing(tmp_path):
    with new_folder(tmp_path) as draft:
        write_new(draft / "first", b"1")
        with pytest.raises(BadInputError, match="Another command"), new_folder(tmp_path):
            pass
    assert tree(tmp_path) == ["first"]


@pytest.mark.parametrize(("number", "blames_space"), [(errno.ENOSPC, True), (errno.EIO, False)])
def test_only_a_full_disk_is_blamed_on_space(tmp_path, number, blames_space):
    with pytest.raises(CarlaSyncError) as raised, new_folder(tmp_path, Option("every")):
        raise OSError(number, "why")
    assert ("free some space" in raised.value.sentence) == blames_space
    assert bool(raised.value.options) == blames_space


def test_a_file_replaces_only_an_empty_one(tmp_path):
    (tmp_path / "made_by_mktemp").touch()
    new_file(tmp_path / "made_by_mktemp", b"first")
    with pytest.raises(BadInputError, match="never overwritten"):
        new_file(tmp_path / "made_by_mktemp", b"second")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"first"]


@pytest.mark.parametrize("is_reserved", [False, True])
def test_of_several_writers_of_one_file_exactly_one_succeeds(tmp_path, is_reserved):
    def write(path, start, letter):
        start.wait()
        with suppress(BadInputError):
            new_file(path, letter * 100_000)
            return letter

    for path in (tmp_path / str(attempt) for attempt in range(30)):
        if is_reserved:
            path.touch()
        with ThreadPoolExecutor(4) as pool:
            writers = pool.map(partial(write, path, Barrier(4)), [b"a", b"b", b"c", b"d"])
            (winner,) = filter(None, writers)
        assert path.read_bytes() == winner * 100_000
    assert len(tree(tmp_path)) == 30
