"""What differs between releases, and the faults that a server can be told to act out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Profile:
    version: str
    # The official client that speaks this profile's wire format.
    client: str
    old_tags: bool = False
    ue5: bool = False
    has_weather: bool = True
    # The towns exist only with layers, and the look of an RGB camera only as a profile.
    is_1_0: bool = False
    # Later source builds have one more attribute type than their release's client knows.
    shifts_attribute_types: bool = False
    draws_actor_ids: bool = False
    north_is_plus_y: bool = False
    # A late image is labelled with the frame in which it is sent.
    mislabels_late_images: bool = False

    @property
    def snapshot_index(self):
        return 16 if self.client == "0.9.15" else 17

    @property
    def first_attribute_type(self):
        return 0 if self.client == "0.9.15" and not self.shifts_attribute_types else 1


_LATEST = Profile("0.9.16", client="0.9.16")
PROFILES = {
    "0.9.13": replace(_LATEST, version="0.9.13", old_tags=True),
    "0.9.15": Profile("0.9.15", client="0.9.15", mislabels_late_images=True),
    "0.9.16": replace(_LATEST, draws_actor_ids=True, north_is_plus_y=True),
    "0.10.0": replace(_LATEST, version="0.10.0", ue5=True, has_weather=False),
    "1.0": replace(_LATEST, version="1.0", ue5=True, is_1_0=True),
}


@dataclass(frozen=True)
class Quirks:
    """Ticks count from the first sensor's spawning, so a run's own follow its warm-up."""

    # Images come this late in wall time, with a wrong timestamp and transform.
    image_delay_s: float = 0.0
    # Of a sensor with `sensor_tick`, these reports come a tick late. Its first is number 0.
    slipped_reports: Sequence[int] = ()
    # Sensors idle until then, as they do while the client's stream is connecting.
    connects_at: int = 0
    gyro_nan_at: int | None = None
    gyro_turned_wrongly: bool = True
    # None is as the release has it.
    north_is_plus_y: bool | None = None
    # Every LiDAR measurement gets a point at 1e38 and one at NaN.
    invalid_points: bool = False
    flat_two_wheelers: bool = False
    parked_cars_in_parts: bool = False
    # Until then every vehicle but the hero is dormant, as far ones are on a large map.
    dormant_until: int = 0
    # Nothing of these ticks reaches the client, as when its connection is slow.
    loses: Sequence[int] = ()
    # The LiDARs send nothing from then on.
    silent_from: int | None = None
    # The ego hits a pole on these ticks.
    collides_at: Sequence[int] = ()
    # A collision reaches the client this many ticks after its own, as on a starved machine.
    collisions_late_by: int = 0
    # A call that wants no answer is served this late, by another of the server's threads.
    unanswered_calls_lag_s: float = 0.0
    # Spawning the hero takes this long, as while a large map's tiles load.
    tiles_load_s: float = 0.0
    # A tick takes at least this long, most of it after the snapshot, as rendering does.
    tick_s: float = 0.0
    # As with -quality-level=Low.
    crashes_on_load: bool = False
    # After this tick's snapshot, the server closes every socket, or answers only with its version.
    dies_at: int | None = None
    hangs_at: int | None = None
