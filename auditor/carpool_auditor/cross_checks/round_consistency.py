"""Cross-log check that all parties logged the same values for each handshake and round."""

from collections.abc import Iterator

from carpool_auditor.checks.findings import Finding, LogOwner
from carpool_auditor.cross_checks.release_consistency import ReleaseConsistencyChecker
from carpool_auditor.log.parser import LogEntry
from carpool_core.identity import audit_events as events
from carpool_core.study.bundle import abbreviate_digest, compute_sha256
from carpool_policy.context import PolicyContext

# Event type -> (field of its round or epoch number, fields that must be equal in all logs).
_SHARED_FIELDS: dict[type, tuple[str, tuple[str, ...]]] = {
    events.CohortInvited: ("round", ("context", "query")),
    events.KeysShared: ("round", ("context", "query", "cohort")),
    events.SurvivorsSigned: ("round", ("survivors_hash", "survivors")),
    events.SharesDisclosed: ("round", ("seeds_of",)),
    events.UploadsSummed: ("round", ("survivors",)),
    events.SumDecrypted: ("round", ("survivors",)),
    events.SumApplied: ("round", ("survivors", "state")),
    events.HandshakeStarted: ("epoch", ("roster",)),
    events.EpochJoined: ("epoch", ("roster", "key_hash")),
}
# Fields that logs under version 1 of the rules lack.
_OPTIONAL_FIELDS: dict[type, tuple[str, ...]] = {
    events.KeysShared: ("indices", "draw", "single_use"),
    events.EpochJoined: ("pool",),
}
_FIELD_LABELS = {
    "indices": "cohort",
    "draw": "number of the cohort",
    "single_use": "statistics",
    "pool": "sites that cohorts are drawn from",
    "survivors_hash": "list of survivors",
    "survivors": "number of survivors",
    "seeds_of": "sites whose own masks were removed",
    "state": "resulting state",
    "cohort": "size of the cohort",
    "key_hash": "key",
}


type _RoundKey = tuple[str, str | None, str, int]  # orchestrator, study, "round" or "epoch", number
type _Claim = tuple[object, LogOwner, int, int]  # value, first owner to log it, entry index, count


class RoundConsistencyChecker:
    """Collects the values that each log claims for a round or epoch, and reports conflicts."""

    def __init__(self) -> None:
        self._first_claims: dict[_RoundKey, dict[str, _Claim]] = {}
        self._conflicts: dict[tuple[_RoundKey, str], dict[object, _Claim]] = {}
        self._release_checker = ReleaseConsistencyChecker()

    def add_entry(self, owner: LogOwner, entry: LogEntry, context: PolicyContext | None) -> None:
        """Record the shared fields of `entry`; `context` is None for an orchestrator's entry."""
        if context:
            self._release_checker.add_entry(owner, entry, context)
        if (event := entry.event) is None or type(event) not in _SHARED_FIELDS:
            return
        counter, fields = _SHARED_FIELDS[type(event)]
        # Key by orchestrator id: same-named orchestrators, as in two simulations, can share a study digest.
        key = context.orchestrator if context else owner.id, entry.study, counter, getattr(event, counter)
        claims = self._first_claims.setdefault(key, {})
        for field in (*fields, *(field for field in _OPTIONAL_FIELDS.get(type(event), ()) if entry.data.get(field))):
            # Compare values as logged, so that one of the wrong type is a conflict too.
            value = [owner.id, *context.roster] if context and field == "roster" else entry.data[event.get_key(field)]
            if type(value) not in (str, int):
                value = compute_sha256(repr(sorted(value)).encode())
            claim = claims.get(field)
            if claim is None or claim[0] == value:
                claims[field] = _increment_count(claim or (value, owner, entry.index, 0))
            else:
                conflicts = self._conflicts.setdefault((key, field), {})
                conflicts[value] = _increment_count(conflicts.get(value) or (value, owner, entry.index, 0))

    def iter_findings(self) -> Iterator[Finding]:
        """Yield a finding for each minority value, then the release findings.

        The minority is not necessarily at fault: it may have been sent different values.
        """
        for (key, field), conflicts in self._conflicts.items():
            claims = sorted([self._first_claims[key][field], *conflicts.values()], key=lambda claim: -claim[3])
            (_, majority, majority_index, _), *minority = claims
            _, study, counter, number = key
            study_name = abbreviate_digest(study or "")
            subject = f"{_FIELD_LABELS.get(field, field)} in {counter} {number} of the study {study_name}"
            for _, owner, index, _ in minority:
                reason = f"it disagrees with {majority.name}'s entry {majority_index} on the {subject}"
                yield Finding("agreement", owner.name, owner.path, index, reason)
        yield from self._release_checker.iter_findings()


def _increment_count(claim: _Claim) -> _Claim:
    return claim[0], claim[1], claim[2], claim[3] + 1
