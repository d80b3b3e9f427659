import gc
import weakref

import pytest

from carla_sync.runtime import loading_modules


class Cycle:
    def __init__(self):
        self.itself = self


def test_garbage_is_still_collected_after_modules_fail_to_load():
    with pytest.raises(ImportError), loading_modules():
        garbage = weakref.ref(Cycle())
        raise ImportError
    assert gc.isenabled()
    gc.collect()
    assert garbage() is None
