"""A study's epoch, round and cohort numbers. Each is saved before it is used, so that none is used twice."""

from collections import Counter
from collections.abc import Sequence

from carpool_core.study.messages import ReadinessResponse, get_initial_state_id
from carpool_orchestrator.coordination.progress import ProgressRecorder
from carpool_orchestrator.models import SequenceCounters
from carpool_orchestrator.study_store import OrchestratorStudyStore


class SumSequence:
    """The only writer of a study's SequenceCounters while a job runs."""

    def __init__(self, store: OrchestratorStudyStore) -> None:
        self._store = store
        self._counters = SequenceCounters.load_optional(store.counters_path) or SequenceCounters()

    @property
    def last_round(self) -> int:
        """The highest round number used so far, including dropped rounds."""
        return self._counters.round

    @property
    def last_draw(self) -> int:
        """The highest index of a training cohort used so far."""
        return self._counters.draw

    @property
    def is_restored(self) -> bool:
        """Whether the numbers come from a backup, and `catch_up` is due."""
        return self._counters.is_restored

    @property
    def remaining_sum_count(self) -> int:
        """How many more sums the sites will accept."""
        return self._store.spec.max_sum_count - self._counters.round

    def is_state_unused(self, state: bytes) -> bool:
        """Return whether no round has started from `state`, so that the sites will upload its validation error."""
        if state == get_initial_state_id(self._store.digest):  # every tuning trial returns to it
            return not self._counters.round
        return state.hex() != self._counters.state

    def begin_epoch(self) -> int:
        """Return the next epoch number."""
        self._update_counters(epoch=self._counters.epoch + 1)
        return self._counters.epoch

    def begin_round(self, state: bytes, draw_index: int) -> int:
        """Return the next round number, for a sum from `state` over the cohort `draw_index`."""
        counters = self._counters
        self._update_counters(round=counters.round + 1, draw=max(counters.draw, draw_index), state=state.hex())
        return self._counters.round

    def reserve_round(self, draw_index: int) -> None:
        """Use up the next round number and `draw_index`, for a round whose starting state is not yet known."""
        self._update_counters(round=self._counters.round + 1, draw=draw_index)

    def begin_reserved_round(self, state: bytes) -> int:
        """Return the number that `reserve_round` has just used up, for a sum from `state`."""
        self._update_counters(state=state.hex())
        return self._counters.round

    def catch_up(self, responses: Sequence[ReadinessResponse], progress: ProgressRecorder) -> None:
        """Continue from the sites' counters and their most common state, if those are ahead of a restored backup."""
        run, states = progress.run_state, Counter(response.latest_state for response in responses)
        if (latest := states.most_common(1)[0][0]) and latest[0] > run.round_count:
            progress.update_run_state(state=latest[1].hex(), lost_round_count=latest[0] - len(run.rounds))
        self._update_counters(
            round=max(self._counters.round, *(response.last_round for response in responses)),
            draw=max(self._counters.draw, *(response.last_draw for response in responses)),
            state=progress.run_state.state,  # its validation error may have been uploaded
            is_restored=False,
        )

    def _update_counters(self, **changes: object) -> None:
        self._counters = self._counters.replace(**changes)
        self._counters.save(self._store.counters_path)
