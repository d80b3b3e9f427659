"""The two usual mistakes in a transform, which put the points too far off for any search."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from carla_sync.alignment.corrections import Evidence
from carla_sync.alignment.shots import edges_near, load_shot
from carla_sync.alignment.verdicts import ALIGNED, EXTRINSICS, Verdict, judge
from carla_sync.dataset.frames import AlignedFrame
from carla_sync.dataset.projection import Projector
from carla_sync.errors import BadInputError
from carla_sync.geometry.camera_model import BODY_FROM_OPTICAL
from carla_sync.geometry.trajectories import NoPose
from carla_sync.geometry.transforms import Array, inverse

_FRAMES = 4
_MIX_UPS: dict[str, Callable[[Array], Array]] = {
    "The transform fits when inverted: it was given from camera to LiDAR.": inverse,
    "The transform fits when turned from x forward to the optical frame, which has z forward.": (
        lambda mount: inverse(BODY_FROM_OPTICAL) @ mount
    ),
}


def find_mix_up(
    projector: Projector, frames: Sequence[AlignedFrame], camera: str
) -> Verdict | None:
    """Undoes each mistake in a few of these frames, and sees whether the edges then agree."""
    frames = [frame for frame in frames if camera in frame.captures]
    evidence: dict[str, list[Evidence]] = {reason: [] for reason in _MIX_UPS}
    for frame in frames[:: max(len(frames) // _FRAMES, 1)]:
        with suppress(BadInputError, NoPose):
            sweep, shot = projector.sweep(frame), load_shot(projector, frame, camera)
            mount = projector.mount(camera, sweep.time_ns or 0)
            motion = inverse(mount) @ shot.view.camera_from_lidar
            for reason, undo in _MIX_UPS.items():
                view = shot.view._replace(camera_from_lidar=undo(mount) @ motion)
                tried = replace(shot, view=view, rates=None)
                evidence[reason].append(tried.examine(edges_near(sweep, [view]))[1])
    for reason, found in evidence.items():
        if judge(found, projector.lens(camera), knows_motion=False).verdict == ALIGNED:
            return Verdict(EXTRINSICS, reason, {})
    return None
