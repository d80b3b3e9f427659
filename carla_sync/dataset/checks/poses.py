"""Checks that the recorded poses are those of the vehicle that carries the LiDAR."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from carla_sync.dataset.checks.findings import Finding, error, info, warning
from carla_sync.dataset.checks.sensor import Sensor, samples
from carla_sync.dataset.checks.sweep_pairs import SweepPair, informative_pairs, times_ns_of
from carla_sync.dataset.lidars.sweeps import time_ns_of
from carla_sync.dataset.transforms.buffer import NO_POSES, TransformBuffer
from carla_sync.dataset.transforms.links import BODY_NAMES, WORLD_NAMES, TrackedLink, stem
from carla_sync.errors import BadInputError, Option
from carla_sync.geometry.trajectories import NoPose

_CANDIDATES, _QUERIES = 20, 3000
_SAYS_NED = re.compile("(?<![a-z])ned(?![a-z])", re.IGNORECASE)
_AS_NED = "they are read as NED, with y right and z down"
_FLU_FROM_FRD = np.diag([1.0, -1, -1, 1])


def cloud_in_world(lidar: Sensor) -> Iterator[Finding]:
    """Decides whether clouds that are given in a world frame come from a LiDAR on the vehicle or
    from a fixed one at the roadside, and reports which."""
    tree, stream = lidar.tree, lidar.stream
    if tree.viewpoint == stream.frame_id:
        return
    if lidar.sweeps and not tree.choice.base and not lidar.trusts("fixed-sensor"):
        vehicle = tree.viewpoint
        if _stays_behind(lidar):
            tree.stand_still(times_ns_of(lidar.sweeps))
            message = (
                f"{stream} is fixed in the world, so the poses of {vehicle} are not applied to "
                "its points."
            )
            yield info("fixed-sensor", lidar.topic, message)
            return
    message = (
        f"{stream} is in the world frame {stream.frame_id}, so its points are transformed into "
        f"{tree.viewpoint} with the pose at each cloud's stamp."
    )
    yield info("cloud-in-world", lidar.topic, message)


def _stays_behind(lidar: Sensor) -> bool:
    """Says whether a cloud given in a world frame comes from a fixed sensor, because its points do
    not move with the vehicle. If the vehicle hardly moves, the frame's position in tf decides."""
    from scipy.spatial import cKDTree

    tree, frame = lidar.tree, lidar.stream.frame_id
    is_above = tree.driven and all(up for _, up in tree.links.routes(tree.driven.parent)[frame])
    is_world = is_above or stem(frame).startswith(WORLD_NAMES)
    placed = []
    for capture in samples(lidar.sweeps, _CANDIDATES):
        with suppress(NoPose, BadInputError):
            placed.append((capture, tree.mount(frame, tree.ego, time_ns_of(capture) or 0)[:3, 3]))
    if not placed:
        return not is_world
    first, start = placed[0]
    last, end = max(placed, key=lambda one: float(np.linalg.norm(one[1] - start)))
    before, after, travel_m = lidar.points(first), lidar.points(last), np.linalg.norm(end - start)
    if travel_m < 1 or not len(before) or not len(after):
        return not is_world
    followed = np.linalg.norm(np.median(after, axis=0) - np.median(before, axis=0)) / travel_m
    if not is_world:
        return bool(followed < 0.5)
    apart_m = cKDTree(before).query(after[:: len(after) // _QUERIES + 1])[0]
    return bool(followed < 0.1 and np.mean(apart_m < 0.1) > 0.8)


def own_motion(lidar: Sensor) -> Iterator[Finding]:
    """Checks that the recorded poses agree with the LiDAR's motion between a few pairs of sweeps.
    If they do not, it tries other pose topics and other axis conventions, and tests whether the
    sensor stands still."""
    tree, stream = lidar.tree, lidar.stream
    link = tree.driven
    if link and link.dispute:
        yield error(link.dispute.code, None, link.dispute.sentence)
        return
    if not link or stream.is_simulated or link.track.topic in lidar.frames.derived_topics:
        return
    topic, is_guess = link.track.topic, link in tree.guessed and bool(link.child)
    is_optional = is_guess and not tree.choice.poses and not tree.choice.world
    if is_optional and not _covers_most_sweeps(lidar):
        lidar.frames.buffers[stream.frame_id] = tree.replacing_poses()
        yield from own_motion(lidar)
        return
    pairs = list(informative_pairs(lidar)) if tree.viewpoint == stream.frame_id else []
    code = _fault(tree, pairs)
    if not code and (turned := _named_ned(lidar)) and not _fault(turned, pairs):
        lidar.frames.buffers[stream.frame_id] = turned
        message = (
            f"The poses on {topic} have NED in their name, and the data does not contradict that, "
            f"so {_AS_NED}."
        )
        yield warning("wrong-poses", lidar.topic, message, Option("trust", "wrong-poses"))
        return
    if not code or lidar.trusts(code):
        yield from _guess_findings(lidar, is_tested=bool(pairs)) if is_guess else ()
        return
    cause = f"The poses on {topic} contradict the motion that the sweeps of {stream} show"
    if code == "no-heading":
        cause = f"The poses on {topic} have a position, but no orientation or heading"
    for other, reading in _alternative_poses(tree):
        # With no sweeps to test them on, only other poses can make up for a missing heading.
        is_new = bool(pairs) or bool(other.track and other.track.topic != topic)
        if is_new and all(p.claim(other) is not None for p in pairs) and not _fault(other, pairs):
            lidar.frames.buffers[stream.frame_id] = other
            yield warning(code, lidar.topic, f"{cause}, so {reading}.", Option("poses"))
            return
    if pairs and all(pair.is_still for pair in pairs):
        tree.stand_still(times_ns_of(lidar.sweeps))
        message = (
            f"The sweeps of {stream} show that it stands still while the poses on {topic} move, "
            "so the poses are taken to be another vehicle's, and are not used."
        )
        yield warning("fixed-sensor", lidar.topic, message, Option("trust", "fixed-sensor"))
    elif is_optional:
        while tree.driven:
            tree = lidar.frames.buffers[stream.frame_id] = tree.replacing_poses()
        yield warning(code, lidar.topic, f"{cause}, so they are not used.", Option("poses"))
    else:
        if code == "wrong-poses":
            cause += (
                ". They may be another vehicle's, or not in metres, or their heading or the "
                "LiDAR's mount is wrong"
            )
        message = (
            f"{cause}. Choose other poses or none, or trust `{code}` if they are right after all."
        )
        yield error(code, lidar.topic, message, Option("trust"), Option("poses", NO_POSES))


def _named_ned(lidar: Sensor) -> TransformBuffer | None:
    """Returns a transform buffer that reads the poses as north-east-down, if their topic or parent
    frame has "ned" in its name and the vehicle would otherwise be upside down. Otherwise returns
    None. The name is needed because on a straight road the sweeps fit both conventions."""
    tree = lidar.tree
    if not (link := tree.driven) or lidar.trusts("wrong-poses"):
        return None
    if _SAYS_NED.search(f"{link.parent} {link.track.topic}") and stem(link.child) in BODY_NAMES:
        tilts = np.linalg.norm(link.track.xyz_xyzw[:, 3:5], axis=1)
        if np.median(tilts) < 0.5:
            return tree.replacing_poses(link.track.turned(np.eye(4), _FLU_FROM_FRD))
    return None


def _covers_most_sweeps(lidar: Sensor) -> bool:
    """Says whether at least half of the sweeps have a pose. Poses that are on another clock, or
    that soon stop, would make the job drop most sweeps for lack of a pose."""
    times_ns, covered = times_ns_of(samples(lidar.sweeps, _CANDIDATES)), 0
    for time_ns in times_ns:
        with suppress(NoPose, BadInputError):
            covered += len(lidar.tree.world_from(lidar.tree.ego, time_ns))
    return 2 * covered >= len(times_ns)


def _guess_findings(lidar: Sensor, *, is_tested: bool) -> Iterator[Finding]:
    tree = lidar.tree
    if not (link := tree.driven) or tree.choice.base:
        return
    conflicting = [
        other.track.topic
        for other in tree.guessed
        if abs(other.travel_m - link.travel_m) > 1 + 0.2 * link.travel_m
    ]
    if conflicting and not (is_tested or tree.choice.poses or tree.choice.world):
        message = (
            f"Both {link.track.topic} and {conflicting[0]} could hold the vehicle's poses, and "
            "they differ; choose one."
        )
        yield error("pose-frame", lidar.topic, message, Option("poses"))
    else:
        message = (
            f"{link.track.topic} names no child frame, so it is taken to hold the poses of "
            f"{link.child}."
        )
        yield info("pose-frame", lidar.topic, message, Option("base_frame"))


def _fault(tree: TransformBuffer, pairs: Sequence[SweepPair]) -> str | None:
    """Returns the code of what is wrong with the vehicle's poses, or None: "wrong-poses" if they
    contradict the motion between these pairs of sweeps, "fixed-sensor" if the sweeps show no motion
    at all while the poses move, or "no-heading" if the poses lack an orientation."""
    claims = [(pair, claim) for pair in pairs if (claim := pair.claim(tree)) is not None]
    # One pair may be spoilt by a slipping wheel, or by a lorry that fills the view.
    wrong = sum(pair.contradicts(claim) for pair, claim in claims)
    is_wrong = bool(claims) and wrong >= min(2, len(claims))
    if is_wrong and all(pair.is_still for pair in pairs):
        return "fixed-sensor"
    if not tree.driven or not _has_no_orientation(tree.driven):
        return "wrong-poses" if is_wrong else None
    # A robot with omni wheels may really move sideways without turning, but its sweeps show that.
    along_m, aside_m = np.ptp(tree.driven.track.xyz_xyzw[:, :2], axis=0)
    is_sideways = aside_m > max(0.5, 0.05 * along_m) and stem(tree.driven.child) != tree.viewpoint
    is_shown = bool(claims) and all(pair.confirms(claim) for pair, claim in claims)
    return "no-heading" if is_wrong or (is_sideways and not is_shown) else None


def _has_no_orientation(link: TrackedLink) -> bool:
    return link.travel_m > 1 and not link.track.xyz_xyzw[:, 3:6].any()


def _alternative_poses(tree: TransformBuffer) -> Iterator[tuple[TransformBuffer, str]]:
    """Yields transform buffers that read the vehicle's poses another way: as the LiDAR's own, as
    north-east-down, or from another topic. Each comes with a clause that tells the user which."""
    if not (link := tree.driven):
        return
    with suppress(BadInputError):  # the frames that the user chose are not in the other buffer
        if link in tree.guessed and not tree.choice.base:
            own = replace(link.track, child=tree.viewpoint)
            yield tree.replacing_poses(own), "they are taken to be the LiDAR's own"
        if not _has_no_orientation(link):
            turned = link.track.turned(np.eye(4), _FLU_FROM_FRD)
            yield tree.replacing_poses(turned), _AS_NED
        while not tree.choice.poses and (other := (tree := tree.replacing_poses()).driven):
            yield tree, f"the poses of {other.child} on {other.track.topic} are used"
