"""Locks and resumes a campaign's folder, and keeps its manifest up to date."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from carla_sync.campaign.plan import Plan
from carla_sync.errors import BadInputError, CarlaSyncError
from carla_sync.files.output import hold, replace_text, require_new_folder
from carla_sync.recording.manifest import (
    FILE_NAME,
    Failure,
    Manifest,
    RunEntry,
    RunSummary,
    read_figures,
    read_manifest,
)

# A large manifest takes longer to write than a short run takes to record.
_SAVE_EVERY_S = 5.0


class CampaignFolder:
    """Tracks the status of a campaign's runs in its output folder. Creating this object writes
    nothing."""

    def __init__(self, path: Path, plan: Plan) -> None:
        self.path, self._plan = path, plan
        self._saved_s = 0.0
        self.set_aside: dict[str, str] = {}
        self.load()

    def has_manifest(self) -> bool:
        return (self.path / FILE_NAME).exists()

    @contextmanager
    def held(self) -> Iterator[None]:
        """Creates the campaign's folder and locks it during the `with` block, and saves the
        manifest on entry and exit."""
        with ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(hold(self.path))
            except BlockingIOError:
                raise BadInputError(
                    f"A campaign is already running in {self.path}; wait for it or stop it."
                ) from None
            except OSError as error:
                raise BadInputError(self._cannot_write(error)) from None
            self.load()
            self._save()
            try:
                yield
            finally:
                self._save()

    def finish(self, name: str, figures: RunSummary) -> None:
        self.runs[name].status, self.runs[name].figures = "complete", figures
        if time.monotonic() - self._saved_s > _SAVE_EVERY_S:
            self._save()

    def fail(self, name: str, failure: Failure) -> None:
        self.runs[name].status = "failed"
        self.runs[name].failures.append(failure)
        self._save()

    def unfinished(self) -> list[str]:
        return [name for name, run in self.runs.items() if run.status != "complete"]

    def manifest(self) -> Manifest:
        return Manifest(
            fingerprint=self._plan.fingerprint,
            simulator=self._plan.file.simulator,
            set_aside=self.set_aside,
            runs=list(self.runs.values()),
        )

    def load(self) -> None:
        """Reads each run's status and earlier failures from the disk."""
        earlier = {run.name: run.failures for run in self._earlier_runs()}
        self.runs: dict[str, RunEntry] = {}
        for run in self._plan.runs:
            figures, failures = read_figures(self.path, run.name), earlier.get(run.name, [])
            self.runs[run.name] = RunEntry(
                name=run.name,
                values=dict(run.values),
                status="complete" if figures else "failed" if failures else "pending",
                failures=failures,
                figures=figures,
            )

    def _earlier_runs(self) -> list[RunEntry]:
        try:
            if not self.has_manifest():
                # A kill during the first save leaves only its draft.
                if [path.name for path in self.path.glob("*")] != [f".{FILE_NAME}.draft"]:
                    require_new_folder(self.path)
                return []
        except OSError as error:
            raise BadInputError(self._cannot_write(error)) from None
        earlier = read_manifest(self.path)
        if earlier.fingerprint != self._plan.fingerprint:
            raise BadInputError(
                f"{self.path} was made by a campaign with another rig, simulator, scenario or "
                "matrix; choose a new folder, or resume with the original file."
            )
        return earlier.runs

    def _save(self) -> None:
        try:
            replace_text(self.path / FILE_NAME, self.manifest().json_text())
        except OSError as error:
            raise CarlaSyncError(self._cannot_write(error)) from None
        self._saved_s = time.monotonic()

    def _cannot_write(self, error: OSError) -> str:
        return f"Cannot write to {self.path} ({error.strerror}); check the path and its disk."
