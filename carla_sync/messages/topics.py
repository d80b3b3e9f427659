"""The names of topics and frames."""

EGO = "/carla/ego_vehicle"
ODOMETRY = f"{EGO}/odometry"
VEHICLE_STATUS = f"{EGO}/vehicle_status"
OBJECTS = f"{EGO}/objects"
TF = "/tf"
TF_STATIC = "/tf_static"
FRAMES = "/sync/frames"

MAP_FRAME = "map"
EGO_FRAME = "ego_vehicle"


def sensor(sensor_id: str) -> str:
    return f"{EGO}/{sensor_id}"


def image(sensor_id: str) -> str:
    return f"{EGO}/{sensor_id}/image"


def camera_info(sensor_id: str) -> str:
    return f"{EGO}/{sensor_id}/camera_info"


def boxes(sensor_id: str) -> str:
    return f"{EGO}/{sensor_id}/boxes"


def uncompressed(image_topic: str) -> str:
    return image_topic.removesuffix("/compressed").removesuffix("/compressedDepth")


def camera_info_beside(image_topic: str) -> str:
    return f"{uncompressed(image_topic).rpartition('/')[0]}/camera_info"


def aligned(topic: str) -> str:
    return f"/sync{topic.removeprefix(EGO)}"


def sensor_frame(sensor_id: str) -> str:
    return f"{EGO_FRAME}/{sensor_id}"


def optical_frame(sensor_id: str) -> str:
    return f"{EGO_FRAME}/{sensor_id}_optical"
