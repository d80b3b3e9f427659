"""Images and their intrinsics."""

import numpy as np

from carla_sync.geometry.camera import Pinhole
from carla_sync.geometry.transforms import Array
from carla_sync.messages import cdr


def encode_image(stamp_ns: int, frame_id: str, pixels: Array, encoding: str) -> bytes:
    height, width = pixels.shape[:2]
    image = cdr.make(
        cdr.IMAGE,
        header=cdr.header(stamp_ns, frame_id),
        height=height,
        width=width,
        encoding=encoding,
        is_bigendian=0,
        step=pixels.nbytes // height,
        data=cdr.NO_BYTES,
    )
    return cdr.serialise_around(image, pixels)


def encode_camera_info(stamp_ns: int, frame_id: str, camera: Pinhole) -> bytes:
    projection = np.array(
        [[camera.fx, 0, camera.cx, 0], [0, camera.fy, camera.cy, 0], [0, 0, 1, 0]]
    )
    info = cdr.make(
        cdr.CAMERA_INFO,
        header=cdr.header(stamp_ns, frame_id),
        height=camera.height,
        width=camera.width,
        distortion_model="plumb_bob",
        d=np.zeros(5),
        k=projection[:, :3].flatten(),
        r=np.eye(3).flatten(),
        p=projection.flatten(),
        binning_x=0,
        binning_y=0,
        roi=cdr.make("sensor_msgs/msg/RegionOfInterest", 0, 0, 0, 0, False),
    )
    return cdr.serialise(info)
