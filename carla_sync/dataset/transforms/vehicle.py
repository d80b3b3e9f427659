"""Works out which frame is the vehicle, and which tf link gives its poses in the world."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from carla_sync.dataset.transforms.links import (
    BODY_NAMES,
    LEAST_TRAVEL_M,
    WORLD_NAMES,
    LinkTree,
    PoseTrack,
    Step,
    TrackedLink,
    is_vehicle,
    stem,
)

# No joint of a vehicle goes further.
_LONGEST_JOINT_M = 2.0


class VehicleFinder:
    """Finds the vehicle that carries a sensor, from how the links move and what they are named."""

    def __init__(
        self,
        links: LinkTree,
        tracks: Sequence[PoseTrack],
        sensor: str,
        others: Collection[str],
        base: str | None,
        world: str | None,
    ) -> None:
        """Sorts the odometry topics among `tracks` by how likely each is to hold the vehicle's
        poses. `others` are the frames of the vehicle's other sensors, and `base` and `world` are
        the frames that the user chose, if any."""
        self._links, self._sensor, self._base, self._world = links, sensor, base, world
        named = [TrackedLink(track) for track in tracks if track.child and not track.is_on_tf]
        # Poses that name no child frame. They may be the vehicle's, if nothing else is.
        self.guessed = [
            TrackedLink(replace(track, child=child))
            for track in tracks
            if not track.child and (child := self._likely_child(track, others)) is not None
        ]
        self.odometry = sorted(
            (*named, *self.guessed),
            key=lambda link: (link.parent not in (world, sensor), link.rank),
        )

    def _likely_child(self, track: PoseTrack, others: Collection[str]) -> str | None:
        """Guesses the child frame of poses that name none. Returns the vehicle's frame, or None if
        tf already links every sensor to their world."""
        bodies = [frame for frame in self._links.frames if stem(frame) in BODY_NAMES]
        for frame in [self._base] if self._base else [self._sensor, *others, *bodies]:
            if not self._links.connects(frame, track.parent):
                body = self._named_body(frame)
                return body if self._base or stem(body) in BODY_NAMES else self._root(frame)
        return None

    def _root(self, frame: str) -> str:
        routes = self._links.routes(frame)
        return [top for top, route in routes.items() if all(up for _, up in route)][-1]

    def frame_on_vehicle(self, others: Collection[str]) -> str:
        """Returns a frame that moves with the vehicle. That is the sensor's own, unless its data is
        given in a world frame."""
        bodies = [frame for frame in self._links.frames if is_vehicle(frame)]
        followed = [link.child for link in self.odometry]
        for frame in filter(None, (self._base, *others, *bodies, *followed)):
            link = self.vehicle_link(frame)
            if not link or link.child == self._sensor:
                continue
            is_sure = link.travel_m >= LEAST_TRAVEL_M or stem(link.parent) in WORLD_NAMES
            is_sure |= not link.track.is_on_tf or link.parent == self._world
            beyond = self._links.routes(link.parent).get(self._sensor)
            if is_sure and beyond is not None and not any(map(goes_down_tf, beyond)):
                return frame
        return self._sensor

    def vehicle_link(self, frame: str) -> TrackedLink | None:
        """Returns the link that gives the vehicle's poses, such as odom -> base_link. It is the
        nearest link above `frame` that travels. Links below it are joints, and links above it, such
        as map -> odom, are localisation corrections that jump. The frames' names decide only if no
        link travels."""
        above = dict(self._links_above(frame))
        below_body = {link for link, _ in self._links.routes(frame)[self._named_body(frame)]}
        free = [x for x in above if x not in below_body or x.travel_m >= _LONGEST_JOINT_M]
        furthest_m = max((link.travel_m for link in free), default=0)
        enough_m = min(furthest_m / 4, _LONGEST_JOINT_M) if furthest_m >= LEAST_TRAVEL_M else np.inf
        travelling = {link for link in free if link.travel_m >= enough_m}
        lowest = [link for link in free if link in travelling and not travelling & above[link]]
        named = [link for link in free if stem(link.parent) in WORLD_NAMES]
        if not named and stem(self._named_body(frame)) in BODY_NAMES:
            named = [link for link in free if stem(link.parent) not in BODY_NAMES]
        odometry = [link for link in self.odometry if self._links.connects(link.child, frame)]
        guessed = [link for link in odometry if link in self.guessed]
        odometry = [x for x in odometry if x not in guessed or x.parent == self._world]
        candidates = [
            *(link for link in odometry if link.parent == self._world),
            *sorted(lowest, key=lambda link: link.rank),
            *(link for link in odometry if link.travel_m >= LEAST_TRAVEL_M),
            *sorted(named, key=lambda link: stem(link.parent) != "odom"),
            *odometry,
            *sorted(guessed, key=lambda link: link.travel_m < LEAST_TRAVEL_M),
            *(link for link in free if link.travel_m),
            *(link for link in reversed(free) if not link.is_fixed),
        ]
        if candidates and candidates[0].dispute:  # an odometry topic has only one of the two
            return next((link for link in odometry if not link.dispute), candidates[0])
        return next(iter(candidates), None)

    def _links_above(self, frame: str) -> Iterator[tuple[TrackedLink, set[object]]]:
        """Yields the /tf links above a frame, nearest first, each with the links on the way to
        it."""
        for route in self._links.routes(frame).values():
            if not route or any(not is_upward and not link.is_fixed for link, is_upward in route):
                continue
            link, is_upward = route[-1]
            if is_upward and isinstance(link, TrackedLink) and link.track.is_on_tf:
                yield link, {link for link, _ in route[:-1]}

    def _named_body(self, frame: str) -> str:
        """Returns the connected frame that is named like a vehicle's, or else the frame itself."""
        if self._base and self._links.connects(frame, self._base):
            return self._base
        for body, route in self._links.routes(frame).items():
            if stem(body) in BODY_NAMES and not any(map(goes_down_tf, route)):
                return body
        return frame

    def ego_frame(self, on_vehicle: str, driven: TrackedLink | None) -> str:
        """Returns the vehicle's own tf frame, such as base_link. `on_vehicle` is any frame that
        moves with the vehicle, and `driven` is the link that gives its poses, such as odom ->
        base_link."""
        routes, body = self._links.routes(on_vehicle), self._named_body(on_vehicle)
        if stem(body) in BODY_NAMES and (driven, True) not in routes[body]:
            return body
        return driven.child if driven else self._root(on_vehicle)


def goes_down_tf(step: Step) -> bool:
    """Says whether a step through the tf tree goes from parent to child along a /tf link. Such a
    child may move on its own."""
    link, is_upward = step
    return isinstance(link, TrackedLink) and not is_upward
