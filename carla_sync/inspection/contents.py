"""Builds the sections of the HTML report that show a bag's path, cameras and labels."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

import cv2
import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from carla_sync.dataset.catalogue import Catalogue, Role, Stream, find_stream
from carla_sync.dataset.lidars.sweep_reader import SweepReader
from carla_sync.dataset.lidars.sweeps import Deskewing
from carla_sync.dataset.sources.bag_frames import BagFrames
from carla_sync.dataset.sources.frames import spread
from carla_sync.errors import CarlaSyncError, Note
from carla_sync.files import pages
from carla_sync.files.pages import PLOT_COLOUR, PLOT_WIDTH_IN, Html
from carla_sync.geometry.trajectories import MAX_GAP_NS
from carla_sync.geometry.transforms import Array
from carla_sync.inspection.inspector import Inspection
from carla_sync.inspection.sensor_checks import frames_of
from carla_sync.messages.cdr import DecodeError
from carla_sync.messages.images import decode_image
from carla_sync.messages.kinds import Kind
from carla_sync.messages.motion import decode_sample
from carla_sync.viewing.colours import class_colours
from carla_sync.viewing.pictures import camera_picture
from carla_sync.viewing.snapshots import CameraImage, Snapshot, Snapshots, for_viewing

_PICTURES, _WIDEST_PX, _JPEG_QUALITY = 4, 1080, 85
_PATH_POINTS, _BOX_MESSAGES, _MOST_CLASSES = 2000, 200, 30
_EARTH_RADIUS_M = 6_371_000
_PATH_MARGIN_M = 8


def content_sections(inspection: Inspection, worded: Callable[[Note], str]) -> Iterator[Html]:
    """Yields the sections for which the bag has data. `worded` turns a note into text."""
    catalogue, cameras = inspection.catalogue, inspection.projection.cameras
    matching = replace(inspection.matching, reference=inspection.report.reference)
    source, problem = None, ""
    try:
        frames = BagFrames(catalogue, for_viewing(matching, cameras))
        source = Snapshots(frames, inspection.projection, with_points=None)
    except CarlaSyncError as error:
        problem = worded(Note("no-overlay", error.sentence, error.options))
    yield from _path(inspection, source.road_lines_m if source else ())
    named = [find_stream(catalogue.streams.values(), name, Kind.IMAGE) for name in cameras]
    main = [stream for stream in catalogue.of_kind(Kind.IMAGE) if not stream.origin]
    if shown := named or sorted(main, key=lambda stream: stream.role is not Role.COLOUR):
        yield pages.heading("Cameras")
        yield from _cameras(inspection, shown, source)
        if problem:
            yield pages.paragraph(f"No points or boxes are drawn on the images. {problem}")
        yield from (pages.paragraph(worded(note)) for note in (source.warnings if source else ()))
    if labels := list(_label_tables(inspection)):
        yield from (pages.heading("Labels"), pages.side_by_side(labels, columns=3))


def _path(inspection: Inspection, road_lines_m: Sequence[Array]) -> Iterator[Html]:
    if not (found := _path_from_poses(inspection) or _path_from_gnss(inspection.catalogue)):
        return
    stamps_ns, xy_m, origin = found
    steps_m = np.hypot(*np.diff(xy_m, axis=0).T)
    # Where the positions pause, the way between them is not known.
    is_known = abs(np.diff(stamps_ns)) <= max(MAX_GAP_NS, 3 * np.median(np.diff(stamps_ns)))
    yield pages.heading("Path")
    if np.ptp(xy_m, axis=0).max() < 1:
        yield pages.paragraph(f"The vehicle stays within a metre of one place, {origin}.")
        return
    pieces = np.split(xy_m, np.flatnonzero(~is_known) + 1)
    caption = f"About {steps_m[is_known].sum():,.0f} m driven, {origin}."
    yield pages.plot(partial(_path_plot, pieces, road_lines_m), caption)


def _path_from_poses(inspection: Inspection) -> tuple[Array, Array, str] | None:
    """Returns the vehicle's stamps, its N x 2 positions, and a phrase that names their source. It
    synchronises no other sensor with the reference topic, so the path is drawn even if one has a
    wrong clock."""
    catalogue, topic = inspection.catalogue, inspection.report.reference
    with suppress(CarlaSyncError):  # the findings say why
        if topic:
            frames = frames_of(catalogue, inspection.matching, catalogue.streams[topic], [])
            stream = frames.streams[frames.reference]
            if stream.role is Role.LIDAR:
                with suppress(CarlaSyncError):
                    SweepReader(frames, stream, Deskewing(enabled=False)).level(world=True)
            if (track := frames.transform_buffer(stream.frame_id).track) and len(
                track.stamps_ns
            ) > 1:
                kept = spread(range(len(track.stamps_ns)), _PATH_POINTS)
                origin = f"in the frame {track.parent}, from {track.topic}"
                return track.stamps_ns[kept], track.xyz_xyzw[kept, :2], origin
    return None


def _path_from_gnss(catalogue: Catalogue) -> tuple[Array, Array, str] | None:
    for stream in catalogue.of_role(Role.GNSS):
        topic, fixes = catalogue.bag.topics[stream.topic], {}
        for number in spread(range(len(topic)), _PATH_POINTS):
            with suppress(DecodeError):
                fix = decode_sample(catalogue.read(stream.topic, number))
                place_deg = fix["longitude_deg"], fix["latitude_deg"]
                if fix["status"] >= 0 and np.isfinite(place_deg).all() and any(place_deg):
                    fixes[number] = place_deg
        if len(fixes) > 1:
            places_rad = np.unwrap(np.radians(list(fixes.values())), axis=0)
            xy_m = _EARTH_RADIUS_M * (places_rad - places_rad[0]) * (np.cos(places_rad[0, 1]), 1)
            origin = f"with x east and y north of the first fix on {stream.topic}"
            return np.asarray(topic.arrival_ns)[list(fixes)], xy_m, origin
    return None


def _path_plot(pieces: Sequence[Array], road_lines_m: Sequence[Array]) -> Figure:
    xy_m = np.vstack(pieces)
    size_m = np.ptp(xy_m, axis=0) + 2 * _PATH_MARGIN_M
    height_in = float(np.clip(PLOT_WIDTH_IN * size_m[1] / size_m[0], 2.2, 4.5))
    figure = Figure((PLOT_WIDTH_IN, height_in), constrained_layout=True)
    axes = figure.subplots()
    lines = [line_m[:, :2] for line_m in road_lines_m]
    axes.add_collection(LineCollection(lines, colors="#cbd5e0", linewidths=1), autolim=False)
    axes.add_collection(LineCollection(pieces, colors=PLOT_COLOUR, linewidths=2))
    for label, place_m, marker, colour in (
        ("start", xy_m[0], "o", "#2f855a"),
        ("end", xy_m[-1], "s", "#c53030"),
    ):
        axes.plot(*place_m, marker, color=colour, label=label)
    axes.update_datalim([xy_m.min(axis=0) - _PATH_MARGIN_M, xy_m.max(axis=0) + _PATH_MARGIN_M])
    axes.set_aspect("equal", "datalim")
    axes.set(xlabel="x (m)", ylabel="y (m)")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return figure


def _cameras(
    inspection: Inspection, cameras: Sequence[Stream], source: Snapshots | None
) -> Iterator[Html]:
    catalogue, classes = inspection.catalogue, class_colours(inspection.catalogue.sidecar)
    encodings = inspection.encodings
    snapshot: Callable[[int], Snapshot] | None = cache(source.snapshot) if source else None
    for camera in cameras:
        topic = catalogue.bag.topics[camera.topic]
        images: dict[int, CameraImage] = {}
        if source and snapshot and camera.name in source.cameras:
            for index in _middles(source.frames.indices_with(camera.name)):
                if image := snapshot(index).images.get(camera.name):
                    images[source.frames.messages(index)[camera.name]] = image
        # A camera that is in no frame, as with a wrong clock, is shown as it was recorded.
        for number in () if images else _middles(range(len(topic))):
            with suppress(DecodeError):
                payload = catalogue.read(camera.topic, number)
                images[number] = CameraImage(
                    decode_image(payload, encodings.get(camera.topic)).pixels()
                )
        columns, pictures = 2 if camera.role is Role.COLOUR else 4, []
        for number, image in images.items():
            side_px = min(max(image.pixels.shape[:2]), 2 * _WIDEST_PX // columns)
            bgr = camera_picture(image, camera.role, classes, (side_px, side_px))
            jpeg = cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])[1]
            at_s = (topic.arrival_ns[number] - inspection.start_ns) / 1e9
            caption = f"{at_s:,.1f} s into the bag"
            if image.points and image.view:
                caption += ", with the LiDAR's points"
                if image.view.uncompensated:
                    caption += f". Motion was not compensated, as {image.view.uncompensated}"
            pictures.append(pages.picture(jpeg.tobytes(), caption))
        yield pages.heading(camera.topic, level=3)
        yield (
            pages.side_by_side(pictures, columns)
            if pictures
            else pages.paragraph("None of the images that were tried can be decoded.")
        )


def _middles(numbers: Sequence[int]) -> list[int]:
    """Picks a few messages to show, one from the middle of each equal part of the drive. This
    avoids the drive's start and end, which usually show the least."""
    count = min(_PICTURES, len(numbers))
    return [numbers[int((part + 0.5) * len(numbers) / count)] for part in range(count)]


def _label_tables(inspection: Inspection) -> Iterator[Html]:
    catalogue = inspection.catalogue
    for stream in catalogue.of_kind(Kind.BOXES):
        count = len(catalogue.bag.topics[stream.topic])
        numbers = spread(range(count), _BOX_MESSAGES)
        if rows := _box_counts(catalogue, stream.topic, numbers):
            among = f"all {count:,}" if len(numbers) == count else f"{len(numbers)} of {count:,}"
            table = pages.table(rows, ("class", "objects", "boxes"), figures=2)
            yield pages.captioned(table, f"{stream.topic}, in {among} messages")
    for name, topic in inspection.report.topics.items():
        if shares := list(topic.class_shares.items())[:_MOST_CLASSES]:
            header = "class", "share of pixels" if topic.encoding else "share of points"
            table = pages.table([(n, f"{share:.2%}") for n, share in shares], header, figures=1)
            yield pages.captioned(table, f"{name}, in a sample of its messages")


def _box_counts(catalogue: Catalogue, topic: str, numbers: Sequence[int]) -> list[tuple[str, ...]]:
    """Returns a row for each class, with its number of distinct objects and of boxes."""
    boxes, ids = Counter[str](), defaultdict[str, set[str]](set)
    for number in numbers:
        with suppress(DecodeError):
            for box in catalogue.read(topic, number).message().detections:
                best = max((r.hypothesis for r in box.results), key=lambda h: h.score, default=None)
                name = best.class_id if best else "(no class)"
                boxes[name] += 1
                ids[name].update(filter(None, [box.id]))
    return [
        (name, f"{len(ids[name]):,}" if ids[name] else "-", f"{count:,}")
        for name, count in boxes.most_common(_MOST_CLASSES)
    ]
