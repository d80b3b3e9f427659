"""Lists the differences between CARLA's releases. No other module compares release numbers."""

import re
from dataclasses import dataclass, replace

Release = tuple[int, int, int]


@dataclass(frozen=True)
class ReleaseTraits:
    """Describes how one release behaves. The defaults are those of 0.9.13."""

    # The semantic tags have their old numbers, and one tag covers every vehicle.
    has_old_tags: bool = True
    has_rock_tag: bool = False
    has_ackermann_control: bool = False
    has_autopilot_speed: bool = False
    # An image that is still rendering when the next tick starts can get that tick's frame number.
    mislabels_late_images: bool = False
    # Starting a walker's AI turns its collisions off, so that rays pass through it.
    has_intangible_walkers: bool = False
    # Instance images hold the low 16 bits of actors' ids.
    draws_actor_ids: bool = False
    # Our defaults for an RGB camera's exposure and colour are Unreal 4's, and would look wrong.
    has_own_camera_look: bool = False
    reports_wheel_positions: bool = True
    # A large map loads tiles only around a hero, and moves the engine's origin along with it.
    tiles_large_maps: bool = True


_0_9_13 = ReleaseTraits()
_0_9_14 = replace(
    _0_9_13,
    has_old_tags=False,
    has_ackermann_control=True,
    has_autopilot_speed=True,
    mislabels_late_images=True,
)
_0_9_15 = replace(_0_9_14, has_intangible_walkers=True)
_0_9_16 = replace(_0_9_15, mislabels_late_images=False, draws_actor_ids=True)
_0_10 = replace(
    _0_9_16,
    has_rock_tag=True,
    draws_actor_ids=False,
    has_own_camera_look=True,
    reports_wheel_positions=False,
)
RELEASES: dict[Release, ReleaseTraits] = {
    (0, 9, 13): _0_9_13,
    (0, 9, 14): _0_9_14,
    (0, 9, 15): _0_9_15,
    (0, 9, 16): _0_9_16,
    (0, 10, 0): _0_10,
    (1, 0, 0): replace(_0_10, tiles_large_maps=False),
}


def parse_release(version: str) -> Release | None:
    """Reads a version such as `0.9.16`, `1.0` or `1.0-82c52a7c2`. A bare commit gives None."""
    found = re.match(r"(\d+)\.(\d+)(?:\.(\d+))?", version)
    return (int(found[1]), int(found[2]), int(found[3] or 0)) if found else None


def is_between_releases(version: str) -> bool:
    """Says whether a version is a development build, such as `0.9.15-226-g5c2d2978a` or `0.9.15.2`.
    Such a build may already behave like the next release."""
    return bool(re.match(r"\d+\.\d+(\.\d+\.\d|(\.\d+)?-\d+-g[0-9a-f])", version))


def nearest_known(release: Release) -> Release:
    """Returns the newest release in the table that is not after this one, or else the oldest."""
    return max((known for known in RELEASES if known <= release), default=min(RELEASES))


def traits_of(release: Release) -> ReleaseTraits:
    return RELEASES[nearest_known(release)]
