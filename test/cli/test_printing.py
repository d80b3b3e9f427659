import random
import shlex
from decimal import Decimal

from carla_sync.cli.printing import flags, worded
from carla_sync.errors import BadInputError, Option


def test_the_library_names_a_setting_and_the_program_its_flag():
    error = BadInputError("Too far.", Option("threshold_ns"), Option("offsets_ns", {"/a b": 10**9}))
    assert str(error) == "Too far. See threshold_ns, offsets_ns={'/a b': 1000000000}."
    assert worded(error) == "Too far. See --threshold-ms. Try: --offset '/a b=1'"


def test_an_offset_reads_back_to_the_nanosecond():
    chance = random.Random(0)
    for offset_ns in [0, 123456_370_000_000, *(chance.getrandbits(62) - 2**61 for _ in range(99))]:
        (typed,) = flags(Option("offsets_ns", {"/cam": offset_ns}))
        assert Decimal(shlex.split(typed)[1].removeprefix("/cam=")) * 10**9 == offset_ns


def test_escape_codes_never_reach_the_terminal():
    assert worded(BadInputError("No /\x1b[2Jcam.")) == "No /\\x1b[2Jcam."
