"""Republishes, under /sync, each complete set of synchronised messages."""

from collections import Counter, defaultdict, deque

from rclpy.publisher import Publisher
from rclpy.serialization import deserialize_message
from sensor_msgs.msg import CompressedImage, Image

from carla_sync.messages import cdr, topics
from carla_sync.nodes.base import BaseNode, relative
from carla_sync.recording.plan import PlannedTopic

# The frames of the first two seconds may go out in one burst.
_DEPTH = 32
_MOST_HELD = 256


class Republisher:
    """Republishes synchronised messages under /sync, on the topics that have a subscriber. A
    camera's image goes out with its camera_info, and a colour image also as JPEG."""

    def __init__(self, node: BaseNode) -> None:
        self._node = node
        # The keys of all these are the input topics.
        self._plain: dict[str, Publisher] = {}
        self._jpeg: dict[str, Publisher] = {}
        self._infos: dict[str, dict[int, bytes]] = defaultdict(dict)
        # The stamps of matched images whose camera_info has not come yet.
        self._awaited_ns: dict[str, deque[int]] = defaultdict(lambda: deque(maxlen=_MOST_HELD))
        self._info_topics: dict[str, str] = {}
        # The images of which no JPEG could be made.
        self.undecodable: Counter[str] = Counter()

    def has(self, topic: str) -> bool:
        return topic in self._plain

    def add(self, topic: PlannedTopic, ego: str = topics.EGO_FRAME) -> None:
        name = relative(topics.aligned(topic.name, ego))
        for outputs in (self._plain, self._jpeg):
            if earlier := outputs.pop(topic.name, None):
                self._node.destroy_publisher(earlier)
        self._plain[topic.name] = self._node.advertise(topic.type, name, _DEPTH)
        if topic.type in cdr.PICTURES:
            self._info_topics[topic.name] = topics.camera_info_beside(topic.name)
        if topic.type == cdr.IMAGE and topic.may_be_colour:
            jpeg = self._node.advertise(cdr.COMPRESSED_IMAGE, f"{name}/compressed", _DEPTH)
            self._jpeg[topic.name] = jpeg

    def publish(self, topic: str, stamp_ns: int, data: bytes) -> None:
        if self._plain[topic].get_subscription_count():
            self._plain[topic].publish(data)
        if topic in self._jpeg and self._jpeg[topic].get_subscription_count():
            try:
                self._jpeg[topic].publish(_as_jpeg(data))
            except cdr.DecodeError:
                self.undecodable[topic] += 1
        if (info := self._info_topics.get(topic)) in self._plain:
            self._awaited_ns[info].append(stamp_ns)
            self._publish_camera_infos(info)

    def add_camera_info(self, topic: str, stamp_ns: int, data: bytes) -> None:
        held = self._infos[topic]
        held[stamp_ns] = data
        if len(held) > _MOST_HELD:
            del held[next(iter(held))]
        self._publish_camera_infos(topic)

    def _publish_camera_infos(self, topic: str) -> None:
        """Publishes the camera_info of each synchronised image. It can arrive before or after the
        image is synchronised."""
        awaited_ns, held = self._awaited_ns[topic], self._infos[topic]
        while awaited_ns and held and awaited_ns[0] <= next(reversed(held)):
            if data := held.get(awaited_ns.popleft()):
                self._plain[topic].publish(data)


def _as_jpeg(data: bytes) -> CompressedImage:
    # These bring OpenCV, which most runs never need here.
    import cv2
    from cv_bridge import CvBridge, CvBridgeError

    try:
        image, bridge = deserialize_message(data, Image), CvBridge()
        jpeg = bridge.cv2_to_compressed_imgmsg(bridge.imgmsg_to_cv2(image, "bgr8"), "jpeg")
    # cv_bridge passes on whatever NumPy and OpenCV make of a bad image.
    except (CvBridgeError, cv2.error, RuntimeError, TypeError, ValueError) as error:
        raise cdr.DecodeError(str(error)) from None
    jpeg.header = image.header
    return jpeg
