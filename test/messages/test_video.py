"""Video with lost and damaged packets, judged by FFmpeg's own images of the whole stream."""

import re
from fractions import Fraction
from functools import cache

import numpy as np
import pytest

from carla_sync.messages import cdr
from carla_sync.messages.cdr import DecodeError, Payload
from carla_sync.messages.images import decode_image
from carla_sync.messages.video import VideoDecoder
from support.foreign_bags import MS, T0, messages

av = pytest.importorskip("av")
COUNT = 60
STREAMS = {
    "h264": ("libx264", "keyint=20:bframes=0"),
    # The count of images wraps at 16, so it runs on unbroken over a lost key frame.
    "h264, a GOP of 17": ("libx264", "keyint=17:bframes=0"),
    "h264, B-frames": ("libx264", "keyint=20:bframes=2:b-adapt=0"),
    "h264, open GOP": ("libx264", "keyint=20:bframes=3:b-adapt=0:open-gop=1"),
    "h264, slices and matrices": ("libx264", "keyint=20:bframes=0:slices=3:cqm=jvt"),
    "h264, intra refresh": ("libx264", "keyint=10:bframes=0:intra-refresh=1:ref=1"),
    "h265": ("libx265", "keyint=20:bframes=0:open-gop=0"),
    "h265, open GOP": ("libx265", "keyint=20:bframes=3:b-adapt=0:open-gop=1"),
}


@cache
def encoded(name):
    """Returns the packets as (image's number, is key, bytes), and the images by number."""
    codec, settings = STREAMS[name]
    encoder = av.CodecContext.create(codec, "w")
    encoder.width, encoder.height, encoder.pix_fmt = 96, 64, "yuv420p"
    encoder.time_base = Fraction(1, 10)
    quiet = ":log-level=none:pools=none" if codec == "libx265" else ":threads=1"
    encoder.options = {f"{codec[3:]}-params": f"{settings}:scenecut=0:repeat-headers=1{quiet}"}
    texture, packets = np.random.default_rng(0).integers(90, 255, (32, 24, 1)), []
    for number in range(COUNT):
        pixels = np.full((64, 96, 3), 40, np.uint8)
        pixels[16:48, 3 * number % 72 :][:, :24] = texture
        frame = av.VideoFrame.from_ndarray(pixels, format="bgr24")
        frame.pts = number
        packets += encoder.encode(frame)
    packets += encoder.encode()
    decoder = av.CodecContext.create("h264" if codec == "libx264" else "hevc", "r")
    frames = [frame for packet in [*packets, None] for frame in decoder.decode(packet)]
    images = {frame.pts: frame.to_ndarray(format="bgr24") for frame in frames}
    return [(packet.pts, packet.is_keyframe, bytes(packet)) for packet in packets], images


def decodable(name, packets, order=None, stamp_ns=lambda number: T0 + number * 100 * MS):
    """Returns the numbers of the images that are given, each of which must be exactly right."""
    built, images = messages(), encoded(name)[1]
    sent = [built.serialise(built.compressed(stamp_ns(n), name[:4], d)) for n, _, d in packets]
    decoder = VideoDecoder(lambda at: Payload(cdr.COMPRESSED_IMAGE, "cdr", sent[at]), len(sent))
    given = set()
    for at in range(len(sent)) if order is None else order:
        try:
            pixels = decode_image(decoder.image(int(at))).pixels()
        except DecodeError:
            continue
        assert np.array_equal(pixels, images[packets[at][0]]), f"image {packets[at][0]} is smeared"
        given.add(packets[at][0])
    return given


@pytest.mark.parametrize("name", STREAMS)
def test_a_whole_stream_gives_every_image_in_any_order_even_if_the_camera_stalled(name):
    packets, everything = encoded(name)[0], set(range(COUNT))
    assert decodable(name, packets, np.random.default_rng(0).permutation(COUNT)) == everything
    assert decodable(name, packets, stamp_ns=lambda _: 0) == everything
    stalling = decodable(
        name, packets, stamp_ns=lambda n: T0 + (n + n // 7 + 23 * (n > 44)) * 100 * MS
    )
    assert stalling == everything


@pytest.mark.parametrize("name", STREAMS)
def test_lost_packets_give_no_smeared_image_and_cost_nothing_past_the_next_key_frame(name):
    packets, rng = encoded(name)[0], np.random.default_rng(1)
    keys = [at for at, (_, is_key, _) in enumerate(packets) if is_key]
    bursts = [(0, 1), (1, 1), (2, 1), (3, 1), (2, 15), (2, 16), (keys[1] - 1, 2)]
    bursts += [(keys[1] + step, 1) for step in (-1, 0, 1)]
    for first, count in bursts:
        left = packets[:first] + packets[first + count :]
        given = decodable(name, left)
        decodable(name, left, rng.permutation(len(left))[:10])
        key = next(at for at in keys if at >= first + count)
        # Intra refresh takes a GOP to renew the whole image.
        whole_from = packets[key][0] + 10 * ("refresh" in name)
        assert given >= {*(p[0] for p in packets[:first]), *range(whole_from, COUNT)}


@pytest.mark.parametrize("name", ["h264", "h264, B-frames", "h264, slices and matrices"])
@pytest.mark.parametrize("at", [4, 20])
def test_a_packet_that_is_cut_short_spoils_its_gop(name, at):
    packets = list(encoded(name)[0])
    number, is_key, data = packets[at]
    end = data.rindex(b"\0\0\1") if "slices" in name else (data.rindex(b"\0\0\1") + len(data)) // 2
    packets[at] = number, is_key, data[:end]
    given = decodable(name, packets)
    assert number not in given and given >= {*(p[0] for p in packets[:at]), *range(40, COUNT)}


@pytest.mark.parametrize("way", ["once, on their own", "with every image"])
def test_parameter_sets_are_no_key_frame(way):
    sets = re.compile(b"\0\0\1[\x67\x68].*?(?=\0\0\1)", re.DOTALL)
    packets = encoded("h264")[0]
    described = b"".join(sets.findall(packets[0][2]))
    before = described if way == "with every image" else b""
    left = [(n, is_key, before + sets.sub(b"", data)) for n, is_key, data in packets if n != 5]
    left = left if before else [(-1, False, described), *left]
    order = np.random.default_rng(2).permutation(len(left))
    assert decodable("h264", left, order) == {*range(5), *range(20, COUNT)}
