"""A campaign's folder. A run is finished once its subfolder exists, since that appears by one
rename; campaign.json only reports it."""

import json
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from carla_sync.errors import BadInputError, CarlaSyncError
from carla_sync.files.output import hold, replace_text, require_new_folder

if TYPE_CHECKING:
    from carla_sync.campaign.plan import Plan

FILE_NAME = "campaign.json"
RUN_FILE = "run.json"
ATTEMPTS = "attempts"
FORMAT_VERSION = 1
# A large listing takes longer to write than a short run takes to record.
_SAVE_EVERY_S = 5.0

Entry = dict[str, Any]


def read_listing(folder: Path) -> dict[str, Any]:
    path = folder / FILE_NAME
    try:
        listing = json.loads(path.read_bytes())
        if listing["format_version"] != FORMAT_VERSION:
            raise BadInputError(f"{path} has a newer format; upgrade carla_sync to read it.")
        runs = [
            {
                "name": Path(run["name"]).name,
                "values": dict(run["values"]),
                "failures": list(run["failures"]),
            }
            for run in listing["runs"]
        ]
        return {"fingerprint": listing["fingerprint"], "runs": runs}
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        raise BadInputError(
            f"{path} cannot be read as a campaign's listing; restore it, or use another folder."
        ) from None


def read_figures(folder: Path, name: str) -> Entry | None:
    """None unless the run is finished."""
    if not (folder / name).exists():
        return None
    try:
        figures = json.loads((folder / name / RUN_FILE).read_bytes())
        keys = ("server", "frames", "incomplete_frames", "max_gap_ms", "classes")
        return {key: figures[key] for key in keys}
    except (OSError, ValueError, KeyError, TypeError):
        raise BadInputError(
            f"{folder / name} has no {RUN_FILE} that can be read; move that folder away to have "
            "the run recorded again."
        ) from None


class Listing:
    """What is on disk and what has happened since. Making one writes nothing."""

    def __init__(self, folder: Path, plan: "Plan") -> None:
        self._folder, self._plan = folder, plan
        self._saved_s = 0.0
        # By server, why it is no longer used.
        self.set_aside: dict[str, str] = {}
        self.load()

    def is_on_disk(self) -> bool:
        return (self._folder / FILE_NAME).exists()

    @contextmanager
    def held(self) -> Iterator[None]:
        with ExitStack() as stack:
            try:
                self._folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(hold(self._folder))
            except BlockingIOError:
                raise BadInputError(
                    f"A campaign is already running in {self._folder}; wait for it or stop it."
                ) from None
            except OSError as error:
                raise BadInputError(self._cannot_write(error)) from None
            self.load()
            self._save()
            try:
                yield
            finally:
                self._save()

    def finish(self, name: str, figures: Entry) -> None:
        self.runs[name] |= {"status": "complete", **figures}
        if time.monotonic() - self._saved_s > _SAVE_EVERY_S:
            self._save()

    def fail(self, name: str, failure: Entry) -> None:
        self.runs[name]["status"] = "failed"
        self.runs[name]["failures"].append(failure)
        self._save()

    def unfinished(self) -> list[str]:
        return [name for name, run in self.runs.items() if run["status"] != "complete"]

    def content(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "fingerprint": self._plan.fingerprint,
            "simulator": self._plan.file.simulator,
            "set_aside": self.set_aside,
            "runs": list(self.runs.values()),
        }

    def load(self) -> None:
        failures = defaultdict(list, {run["name"]: run["failures"] for run in self._earlier_runs()})
        self.runs: dict[str, Entry] = {}
        for run in self._plan.runs:
            figures = read_figures(self._folder, run.name)
            self.runs[run.name] = {
                "name": run.name,
                "values": run.values,
                "status": "complete" if figures else "failed" if failures[run.name] else "pending",
                "failures": failures[run.name],
                **(figures or {}),
            }

    def _earlier_runs(self) -> list[Entry]:
        folder = self._folder
        try:
            if not self.is_on_disk():
                # A kill during the first save leaves only its draft.
                if [path.name for path in folder.glob("*")] != [f".{FILE_NAME}.draft"]:
                    require_new_folder(folder)
                return []
        except OSError as error:
            raise BadInputError(self._cannot_write(error)) from None
        earlier = read_listing(folder)
        if earlier["fingerprint"] != self._plan.fingerprint:
            raise BadInputError(
                f"{folder} was made by a campaign with another rig, simulator, scenario or matrix; "
                "choose a new folder, or resume with the original file."
            )
        return earlier["runs"]

    def _save(self) -> None:
        try:
            replace_text(self._folder / FILE_NAME, json.dumps(self.content(), indent=2) + "\n")
        except OSError as error:
            raise CarlaSyncError(self._cannot_write(error)) from None
        self._saved_s = time.monotonic()

    def _cannot_write(self, error: OSError) -> str:
        return f"Cannot write to {self._folder} ({error.strerror}); check the path and its disk."
