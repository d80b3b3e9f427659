from carla_sync.messages.cdr import Message
from carla_sync.nodes.parcels import ParcelFormat


def test_a_parcel_is_a_message_that_ros_can_pass_on():
    from rclpy.serialization import deserialize_message, serialize_message
    from std_msgs.msg import UInt8MultiArray

    parcels = ParcelFormat(["/tf", "/image", "/collision"])
    messages = [
        Message("/collision", 2**62, b"first"),
        Message("/image", 7, b""),
        Message("/collision", 2**62, b"\0second\0"),
    ]
    passed_on = serialize_message(deserialize_message(parcels.pack(5, messages), UInt8MultiArray))
    assert parcels.unpack(passed_on) == (5, messages)
