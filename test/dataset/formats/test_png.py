import io

import cv2
import numpy as np
import pytest
from PIL import Image

from carla_sync.dataset.formats.png import encode_png


@pytest.mark.parametrize("dtype", ["u1", "<u2"])
@pytest.mark.parametrize("shape", [(1, 1), (90, 1, 3), (7, 5, 1), (40, 700, 3), (9, 11, 4)])
def test_libpng_reads_back_every_pixel(dtype, shape):
    pixels = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    for picture in (pixels, pixels[::-1, ::2], pixels // 200):
        data = encode_png(picture)
        Image.open(io.BytesIO(data)).verify()  # the checksums
        found = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
        assert found.dtype == picture.dtype and np.array_equal(found.squeeze(), picture.squeeze())
