import gc
import shlex
import sys
import weakref
from importlib import metadata

import pytest

from carla_sync.runtime import install_command, loading_modules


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


@pytest.mark.parametrize(
    ("requirements", "advice"),
    [
        (["numpy>=1.21", 'av>=16; extra == "video"', 'b; extra == "view"'], "install 'av>=16'`"),
        (["numpy==1.21.5", "av>=16 ; extra == 'video'"], "install 'av>=16' numpy==1.21.5`"),
        (None, "install '.[video]'` in your clone of carla_sync"),
    ],
)
def test_the_advice_on_an_extra_needs_no_package_of_our_name(monkeypatch, requirements, advice):
    monkeypatch.setattr(metadata, "requires", lambda _: requirements)
    assert install_command("video") == f"`{shlex.quote(sys.executable)} -m pip {advice}"
