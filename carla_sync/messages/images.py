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
    size, matrices = (camera.width, camera.height), (projection[:, :3], np.eye(3), projection)
    return encode_calibration(stamp_ns, frame_id, size, ("plumb_bob", np.zeros(5)), matrices)


def encode_calibration(
    stamp_ns: int,
    frame_id: str,
    size: tuple[int, int],
    distortion: tuple[str, Array],
    k_r_p: tuple[Array, Array, Array],
) -> bytes:
    k, r, p = (matrix.astype(float).flatten() for matrix in k_r_p)
    info = cdr.make(
        cdr.CAMERA_INFO,
        header=cdr.header(stamp_ns, frame_id),
        height=size[1],
        width=size[0],
        distortion_model=distortion[0],
        d=distortion[1].astype(float).flatten(),
        k=k,
        r=r,
        p=p,
        binning_x=0,
        binning_y=0,
        roi=cdr.make("sensor_msgs/msg/RegionOfInterest", 0, 0, 0, 0, False),
    )
    return cdr.serialise(info)
