import errno
import os
import resource

import numpy as np
import pytest

from carla_sync.recording.direct_file import DirectFile
from support.processes import in_a_child

SIZES = (0, 1, 4095, 300_000, 17, 4096, 9_000_001, 8 << 20, 262_144, 5)


def refuse(*_):
    raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))


def cut_short(descriptor, data, offset, pwrite=os.pwrite):
    return pwrite(descriptor, data[:8192], offset)


@pytest.mark.parametrize("pwrite", [os.pwrite, refuse, cut_short])
@pytest.mark.parametrize("before", [b"", b"header", bytes(range(256)) * 32], ids=len)
def test_the_file_holds_all_that_was_flushed(tmp_path, monkeypatch, before, pwrite):
    monkeypatch.setattr(os, "pwrite", pwrite)
    path, expected, rng = tmp_path / "file", before, np.random.default_rng(0)
    path.write_bytes(before)
    with DirectFile(path) as file:
        for size in SIZES:
            piece = rng.bytes(size)
            file.writelines([piece, b"end"])
            file.flush()
            expected += piece + b"end"
            assert file.tell() == len(expected) == path.stat().st_size
        file.write(b"unflushed")
    assert path.read_bytes() == expected + b"unflushed"


def test_a_limit_inside_a_block_is_reported_as_itself(tmp_path):
    path = tmp_path / "file"
    path.touch()

    def write_too_much():
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_001,) * 2)
        with pytest.raises(OSError, match="File too large"), DirectFile(path) as file:
            file.write(b"x" * 1_000_000)

    assert in_a_child(write_too_much) == 0
    assert path.read_bytes() == b"x" * 500_001
