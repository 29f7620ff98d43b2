"""Save a running study's state and activity, and report each change to a callback."""

from collections.abc import Callable, Collection, Mapping

from carpool_core.transport.messenger import Messenger
from carpool_orchestrator.coordination.participation import record_round
from carpool_orchestrator.models import RunActivity, RunState
from carpool_orchestrator.study_store import OrchestratorStudyStore

type ProgressCallback = Callable[[RunState, RunActivity], None]


class ProgressRecorder:
    """The only writer of a study's run state and activity while a job runs."""

    def __init__(self, store: OrchestratorStudyStore, messenger: Messenger, on_progress: ProgressCallback) -> None:
        self._store, self._messenger, self._on_progress = store, messenger, on_progress
        self.run_state, self._activity, self._stage = store.load_run_state(), RunActivity(), "starting"

    def update_run_state(self, **changes: object) -> None:
        """Apply `changes` to the run state, save it and report it."""
        self.run_state = self.run_state.replace(**changes)
        self.run_state.save(self._store.run_state_path)
        self._on_progress(self.run_state, self._activity)

    def record_participation(
        self, roster: Collection[str], survivors: Collection[str], absence_reasons: Mapping[str, str]
    ) -> None:
        """Record who took part in the round that has just ended. It is saved together with that round."""
        run = self.run_state
        participation = record_round(run.participation, run.round_count + 1, roster, survivors, absence_reasons)
        self.run_state = run.replace(participation=participation)

    def begin_stage(self, description: str) -> None:
        """Set and report the stage, which is the default description of later activities."""
        self._stage = description
        self.report_activity({})

    def report_activity(self, waiting_for: Mapping[str, str], description: str = "", is_blocked: bool = False) -> None:
        """Save and report the activity if it changed. `waiting_for` maps site ids to reasons."""
        cards = self._messenger.trusted_parties
        reasons = {cards[site].name: str(reason) for site, reason in waiting_for.items() if site in cards}
        activity = RunActivity(description=description or self._stage, stuck=is_blocked, waiting_for=reasons)
        if activity != self._activity:
            self._activity = activity
            self._store.save_activity(activity)
            self._on_progress(self.run_state, activity)
