"""Hands images and clouds to a recorder on the same machine through shared memory.

DDS copies a message five times on its way, which is a third of the pipeline's work. The slots are
memfd files: they are not bound by a container's /dev/shm, and vanish with their processes.
"""

import itertools
import mmap
import os
import secrets
import struct
from collections.abc import Mapping
from pathlib import Path

from pydantic import BaseModel

_LENGTH = struct.Struct("<Q")


class RingAddress(BaseModel):
    pid: int
    name: str
    descriptors: dict[str, list[int]]


class SharedMemoryRing:
    """Each topic's messages go to its slots in turn. The caller must not put more than that
    number ahead of the reader."""

    def __init__(self, descriptors: Mapping[str, list[int]]) -> None:
        self._slots = {topic: itertools.cycle(own) for topic, own in descriptors.items()}
        self._views: dict[int, mmap.mmap] = {}

    @classmethod
    def create(cls, slots: Mapping[str, int]) -> tuple["SharedMemoryRing", RingAddress]:
        name = f"carla_sync_{secrets.token_hex(8)}"
        descriptors = {t: [os.memfd_create(name) for _ in range(n)] for t, n in slots.items()}
        return cls(descriptors), RingAddress(pid=os.getpid(), name=name, descriptors=descriptors)

    @classmethod
    def attach(cls, address: RingAddress) -> "SharedMemoryRing | None":
        """None from another machine, container or user."""

        def reopen(descriptor: int) -> int:
            path = Path(f"/proc/{address.pid}/fd/{descriptor}")
            if address.name not in str(path.readlink()):
                raise FileNotFoundError(path)
            return os.open(path, os.O_RDONLY)

        try:
            return cls(
                {topic: list(map(reopen, own)) for topic, own in address.descriptors.items()}
            )
        except OSError:
            return None

    def put(self, topic: str, data: bytes) -> None:
        slot, size = next(self._slots[topic]), _LENGTH.size + len(data)
        if len(self._views.get(slot, b"")) < size:
            os.ftruncate(slot, size + size // 4)  # clouds vary in size
            self._views[slot] = mmap.mmap(slot, 0)
        _LENGTH.pack_into(self._views[slot], 0, len(data))
        self._views[slot][_LENGTH.size : size] = data

    def take(self, topic: str) -> bytes:
        slot = next(self._slots[topic])
        size = _LENGTH.size + _LENGTH.unpack(os.pread(slot, _LENGTH.size, 0))[0]
        if len(self._views.get(slot, b"")) < size:
            self._views[slot] = mmap.mmap(slot, 0, prot=mmap.PROT_READ)
        return self._views[slot][_LENGTH.size : size]
