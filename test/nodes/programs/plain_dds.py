"""A DDS program that is no ROS node, as CARLA's server is with --ros2. It advertises its arguments,
which are TOPIC=TYPE pairs, through Cyclone's C library. No ROS library would accept a bad name."""

import ctypes
import ctypes.util
import os
import signal
import sys

LOOPBACK = """<General><Interfaces><NetworkInterface name="lo"/></Interfaces>
<AllowMulticast>false</AllowMulticast></General><Discovery><ParticipantIndex>auto</ParticipantIndex>
<MaxAutoParticipantIndex>32</MaxAutoParticipantIndex><Peers><Peer address="127.0.0.1"/></Peers>
</Discovery>"""
# The serialiser's program for a struct of one 32-bit number: its address and offset, then return.
OPERATIONS = (ctypes.c_uint32 * 3)(0x01030000, 0, 0)


class TopicDescriptor(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_uint32) for name in ("size", "alignment", "flags", "key_count")),
        ("type_name", ctypes.c_char_p),
        ("keys", ctypes.c_void_p),
        ("operation_count", ctypes.c_uint32),
        ("operations", ctypes.POINTER(ctypes.c_uint32)),
        ("meta", ctypes.c_char_p),
        ("optional_parts", ctypes.c_uint8 * 64),
    ]


os.environ["CYCLONEDDS_URI"] = LOOPBACK
dds = ctypes.CDLL(ctypes.util.find_library("ddsc") or "libddsc.so.0")
participant = dds.dds_create_participant(int(os.environ["ROS_DOMAIN_ID"]), None, None)
for argument in sys.argv[1:]:
    name, ros_type = argument.split("=")
    package, _, message = ros_type.split("/")
    type_name = f"{package}::msg::dds_::{message}_".encode()
    descriptor = TopicDescriptor(4, 4, 0, 0, type_name, None, 2, OPERATIONS, b"")
    address = ctypes.byref(descriptor)
    topic = dds.dds_create_topic(participant, address, f"rt{name}".encode(), None, None)
    assert dds.dds_create_writer(participant, topic, None, None) > 0
print("advertised")
signal.pause()
