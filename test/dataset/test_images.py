from itertools import combinations

import cv2
import numpy as np

from carla_sync.dataset.cameras.image_display import as_bgr


def test_the_classes_of_a_label_picture_can_be_told_apart():
    """In CIELAB, a difference of about 2 is the least that shows."""
    ids = np.array([[*range(30), 255]], np.uint8)
    (looks,) = cv2.cvtColor(as_bgr(ids, is_labels=True) / np.float32(255), cv2.COLOR_BGR2Lab)
    assert min(np.linalg.norm(a - b) for a, b in combinations(looks[:30], 2)) > 20
    assert np.linalg.norm(looks[:30] - looks[30], axis=1).min() > 2
