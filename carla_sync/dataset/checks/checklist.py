"""Lists and runs the checks. `inspect` reports all of them, and every other job applies those that
concern the data that it uses."""

from carla_sync.dataset.checks import (
    cameras,
    conventions,
    partial_sweeps,
    point_times,
    poses,
    upright,
)
from carla_sync.dataset.checks.findings import Finding
from carla_sync.dataset.checks.sensor import Check, Sensor, Use
from carla_sync.errors import BadInputError, Note

# They run in this order, and each one sees the corrections of those before it.
CHECKS: dict[Check, Use] = {
    cameras.camera_info: Use.INTRINSICS,
    cameras.rectification: Use.INTRINSICS,
    cameras.principal_point: Use.INTRINSICS,
    cameras.focal_length: Use.INTRINSICS,
    partial_sweeps.whole_sweeps: Use.SWEEPS,
    poses.cloud_in_world: Use.SWEEPS,
    poses.own_motion: Use.POSES,
    point_times.meaning_of_times: Use.POINT_TIMES,
    cameras.optical_axes: Use.MOUNT,
    upright.level_vehicle: Use.LEVEL_VEHICLE,
    upright.level_world: Use.LEVEL_WORLD,
    conventions.mixed_frames: Use.CONVENTIONS,
    conventions.changing_intrinsics: Use.CONVENTIONS,
    conventions.transform_tree: Use.CONVENTIONS,
}


def run_checks(sensor: Sensor, *uses: Use) -> list[Finding]:
    """Runs the checks that a sensor needs for the given `uses`, such as de-skewing, and returns
    their findings. A check that has already run is not repeated."""
    checks = [check for check, use in CHECKS.items() if use in uses]
    for check in checks:
        if check not in sensor.findings:
            sensor.findings[check] = list(check(sensor))
    return [finding for check in checks for finding in sensor.findings[check]]


def apply_checks(sensor: Sensor, *uses: Use) -> list[Note]:
    """Runs the checks that a sensor needs for the given `uses`, such as de-skewing, and returns a
    note on each correction. Raises BadInputError for a problem that cannot be corrected."""
    findings = run_checks(sensor, *uses)
    for finding in findings:
        if finding.severity == "error" and not sensor.frames.is_inspected:
            raise BadInputError(finding.message, *finding.options)
    return [finding.note for finding in findings]
