"""Cross-log check that no member of an epoch released a category that another member withholds."""

from collections.abc import Iterator

from carpool_auditor.checks.findings import Finding, LogOwner
from carpool_auditor.log.parser import LogEntry
from carpool_core.identity.audit_events import EpochJoined, SecretsDealt, StatementSigned
from carpool_core.secure_aggregation.release_limits import RELEASE_CATEGORIES, ReleaseCategory
from carpool_policy.context import PolicyContext

type _ReleaseKey = tuple[str, str | None, int, ReleaseCategory]  # orchestrator, study, epoch, category


class ReleaseConsistencyChecker:
    """Collects each site's release limits and actual releases by epoch."""

    def __init__(self) -> None:
        # A site's epoch is None between `offered` and `joined`: a crash can lose the entry that sets it.
        self._epochs: dict[tuple[LogOwner, str | None], int | None] = {}
        self._offers: dict[tuple[LogOwner, str | None, int], tuple[int, list[ReleaseCategory]]] = {}
        self._withheld: dict[_ReleaseKey, tuple[LogOwner, int]] = {}
        self._released: dict[tuple[_ReleaseKey, LogOwner], int] = {}

    def add_entry(self, owner: LogOwner, entry: LogEntry, context: PolicyContext) -> None:
        """Record the limits, epoch change or releases in one action of `owner`."""
        if isinstance(event := entry.event, StatementSigned):
            self._epochs[owner, entry.study] = None
            limits = event.parameters["release"]  # `statistics` is absent unless it is true
            withheld = [category for category in RELEASE_CATEGORIES if not limits.get(category)]
            self._offers[owner, entry.study, event.epoch] = entry.index, withheld
        elif isinstance(event, EpochJoined):
            self._epochs[owner, entry.study] = event.epoch
            index, withheld = self._offers.get((owner, entry.study, event.epoch), (0, []))
            for category in withheld:
                self._withheld[context.orchestrator, entry.study, event.epoch, category] = owner, index
        if isinstance(event, StatementSigned | SecretsDealt | EpochJoined):
            return  # a site's cluster point is released under its own policy alone
        for category in context.released:
            if (epoch := self._epochs.get((owner, entry.study))) is not None:
                self._released.setdefault(((context.orchestrator, entry.study, epoch, category), owner), entry.index)

    def iter_findings(self) -> Iterator[Finding]:
        """Yield a finding for each site and category that was released although a member withholds it."""
        for (key, owner), index in self._released.items():
            if key in self._withheld:
                member, offer_index = self._withheld[key]
                reason = f"it released the {key[3]}, which {member.name} withholds (its entry {offer_index})"
                yield Finding("policy", owner.name, owner.path, index, reason)
