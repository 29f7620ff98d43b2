"""Track which of a study's sites are ready, and why the others are not. No I/O and no clock."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from carpool_core.study.messages import ReadinessRequest, ReadinessResponse
from carpool_core.transport.messages import Message, Refusal, RefusalReason

_DEPARTURE_REASONS = (RefusalReason.NO_GRANT, RefusalReason.POLICY, RefusalReason.NO_DATA)
_MAX_BACKOFF_EXPONENT = 7


@dataclass
class _SiteAvailability:
    is_available: bool = False
    has_responded: bool = False  # to any probe
    reason: RefusalReason | None = None  # why it is unavailable; None if it does not respond
    timed_out: bool = False  # missed a timeout and has not contributed since
    config_fingerprint: str = ""
    readiness: ReadinessResponse | None = None  # its answer to the latest probe
    joined_fingerprint: str | None = None  # at its last handshake; a restart changes the fingerprint
    rejected_peers: frozenset[str] = frozenset()
    failure_count: int = 0  # consecutive failures of the study's code
    last_request: tuple[int, int] | None = None  # (kind, round)
    probe_id: int = 0
    probe_attempt_count: int = 0
    next_probe_time: float = 0


class AvailabilityTracker:
    """Failure detector for one study's sites. Times and backoffs are in seconds."""

    def __init__(self, initial_probe_id: int, initial_backoff: float) -> None:
        self._sites: dict[str, _SiteAvailability] = {}
        self._probe_id, self._initial_backoff = initial_probe_id, initial_backoff
        self.needs_handshake = False

    def set_sites(self, sites: Iterable[str]) -> None:
        """Track exactly `sites`, preserving the state of those already tracked."""
        self._sites = {site: self._sites.get(site, _SiteAvailability()) for site in sites}

    def create_due_probes(self, now: float) -> dict[str, ReadinessRequest]:
        """Return the probes to send at `now`. A site's backoff doubles until it contributes to a sum."""
        probes, ready = {}, set(self.get_ready_sites())
        for site, state in self._sites.items():
            if site not in ready and now >= state.next_probe_time:
                state.probe_id = self._probe_id = self._probe_id + 1
                exponent = min(state.probe_attempt_count, _MAX_BACKOFF_EXPONENT)
                state.next_probe_time = now + self._initial_backoff * 2**exponent
                state.probe_attempt_count += 1
                probes[site] = ReadinessRequest(round=state.probe_id)
        return probes

    def handle_message(self, site: str, message: Message) -> bool:
        """Update `site` from a readiness response or refusal. Return False if `message` is ignored."""
        if (state := self._sites.get(site)) is None:
            return False
        if isinstance(message, ReadinessResponse):
            if message.round == 0:
                state.next_probe_time = state.probe_attempt_count = 0
            elif message.round == state.probe_id:
                state.is_available, state.has_responded, state.reason = True, True, None
                state.readiness = message
            if message.round in (0, state.probe_id) and message.config_fingerprint != state.config_fingerprint:
                state.config_fingerprint, state.rejected_peers = message.config_fingerprint, frozenset()
            return True
        if not isinstance(message, Refusal) or message.reason is RefusalReason.SITTING_OUT:
            return False
        if (message.request_kind, message.round) not in ((ReadinessRequest.kind, state.probe_id), state.last_request):
            return False  # stale or duplicate refusal
        state.last_request, state.has_responded = None, True
        if message.reason in (RefusalReason.HANDSHAKE, RefusalReason.BAD_SUM, RefusalReason.PARTNERS):
            self.needs_handshake = True
            state.rejected_peers |= set(message.rejected_peers)
        if message.reason not in (RefusalReason.HANDSHAKE, RefusalReason.BAD_SUM) and not message.rejected_peers:
            state.is_available, state.reason = False, message.reason
            state.failure_count += message.reason is RefusalReason.WORKER
        return True

    def record_requests(self, requests: Mapping[str, Message]) -> None:
        """Record each site's latest request, so that stale refusals can be ignored."""
        for site in requests.keys() & self._sites.keys():
            self._sites[site].last_request = requests[site].kind, requests[site].round

    def record_handshake(self, roster: Iterable[str]) -> None:
        """Record a successful handshake of `roster`, and clear `needs_handshake`."""
        self.needs_handshake = False
        for state in self._get_states(roster):
            state.joined_fingerprint = state.config_fingerprint

    def record_timeouts(self, sites: Iterable[str]) -> None:
        """Mark `sites` as timed out and unavailable."""
        for state in self._get_states(sites):
            state.is_available, state.timed_out, state.reason = False, True, None

    def record_successes(self, sites: Iterable[str]) -> None:
        """Reset the timeout flag, failure count and backoff of `sites`."""
        for state in self._get_states(sites):
            state.timed_out, state.failure_count, state.probe_attempt_count, state.next_probe_time = False, 0, 0, 0

    def _get_states(self, sites: Iterable[str]) -> list[_SiteAvailability]:
        return [self._sites[site] for site in sites if site in self._sites]

    def get_ready_sites(self) -> list[str]:
        """Return the available sites, greedily dropping some until the rest accept each other."""
        ready = {site: state for site, state in self._sites.items() if state.is_available}
        while conflicts := [(site, peer) for site in ready for peer in ready[site].rejected_peers if peer in ready]:
            counts = Counter(site for conflict in conflicts for site in conflict)
            # On a tie, drop the objecting site: its stricter policy must not exclude others.
            del ready[max(counts, key=lambda site: (counts[site], bool(ready[site].rejected_peers & ready.keys())))]
        return list(ready)

    def get_readiness(self, sites: Iterable[str]) -> list[ReadinessResponse]:
        """Return the latest answers of `sites` to a probe."""
        return [state.readiness for state in self._get_states(sites) if state.readiness]

    def is_epoch_stale(self, roster: Collection[str], candidates: Collection[str]) -> bool:
        """Return whether a site needs a handshake, a candidate is not in `roster`, or a member has left."""
        if self.needs_handshake or not set(candidates).issubset(roster):
            return True
        if any(state.joined_fingerprint != state.config_fingerprint for state in self._get_states(candidates)):
            return True
        ready = set(self.get_ready_sites())
        for site in roster:
            state = self._sites.get(site)
            if state is None or state.reason in _DEPARTURE_REASONS or (state.is_available and site not in ready):
                return True
        return False

    def take_snapshot(self) -> object:
        """Return a value that differs from an earlier one if a cohort may have become possible, or impossible."""
        fingerprints = [state.config_fingerprint for state in self._sites.values()]
        sites = self.get_unavailable_reasons(), self.get_ready_sites(), self.failing_sites
        return sites, self.needs_handshake, fingerprints

    def get_unavailable_reasons(self) -> dict[str, str]:
        """Return a reason for each site that is not ready."""
        ready, conflict_reason = set(self.get_ready_sites()), "it and other sites do not accept each other"
        return {
            site: conflict_reason if state.is_available else state.reason or "it does not answer"
            for site, state in self._sites.items()
            if site not in ready
        }

    @property
    def timed_out_sites(self) -> set[str]:
        """Sites that missed a timeout and have not contributed to a sum since."""
        return {site for site, state in self._sites.items() if state.timed_out}

    @property
    def unresponsive_sites(self) -> list[str]:
        """Sites that have not responded to any probe."""
        return [site for site, state in self._sites.items() if not state.has_responded]

    @property
    def failing_sites(self) -> list[str]:
        """Sites where the study's code failed at least twice in a row."""
        return [site for site, state in self._sites.items() if state.failure_count >= 2]

    def __len__(self) -> int:
        return len(self._sites)
