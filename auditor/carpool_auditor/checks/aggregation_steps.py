"""Checks of the secure aggregation rules that prevent a site's update from being unmasked."""

from carpool_auditor.checks.findings import CheckFailedError, require
from carpool_core.identity.audit_events import InputUploaded, KeysShared, SharesDisclosed, SurvivorsSigned
from carpool_policy.context import AggregationParameters, PolicyContext

AGGREGATION_STEPS = (KeysShared, InputUploaded, SurvivorsSigned, SharesDisclosed)
type AggregationStep = KeysShared | InputUploaded | SurvivorsSigned | SharesDisclosed


class AggregationStepChecker:
    """Checks step order, sum numbering and share disclosure for one study at one site."""

    def __init__(self) -> None:
        self.sum_count = 0  # sequence number of the site's last sum
        self._round_number = self._next_step = self._cohort_size = self._survivor_count = 0
        self._aggregation: AggregationParameters | None = None

    def check_step(self, event: AggregationStep, context: PolicyContext, aggregation: AggregationParameters) -> None:
        """Advance by the step `event`; raise CheckFailedError if it violates the protocol."""
        if isinstance(event, KeysShared):
            self._begin_round(event, context, aggregation)
            return
        if event.round != self._round_number:
            reason = f"`{event.kind}` is for round {event.round}, and the site is in round {self._round_number}"
            raise CheckFailedError("sum", reason)
        if (step := AGGREGATION_STEPS.index(type(event))) < self._next_step:
            violation = "signed two lists of survivors" if type(event) is SurvivorsSigned else "answered one step twice"
            raise CheckFailedError("sum", f"it {violation} in round {event.round}")
        is_next, self._next_step = step == self._next_step, step + 1
        if isinstance(event, SurvivorsSigned):
            self._survivor_count = event.survivors
        require(is_next, "sum", f"`{event.kind}` came with no `{AGGREGATION_STEPS[step - 1].kind}` before it")
        require(aggregation == self._aggregation, "sum", "the sum's number or limits changed during the round")
        if isinstance(event, SurvivorsSigned):
            is_in_range = aggregation.threshold <= event.survivors <= self._cohort_size
            require(is_in_range, "sum", "the survivors are fewer than the threshold, or more than the cohort")
        elif isinstance(event, SharesDisclosed):
            seeds, keys = set(event.seeds_of), set(event.keys_of)
            require(not seeds & keys, "sum", "it gave both kinds of share for one site, which unmasks that site")
            shares_match = len(seeds) == self._survivor_count and seeds | keys <= set(range(self._cohort_size))
            require(shares_match, "sum", "the shares that it gave are not those of the survivors that it signed")

    def _begin_round(self, event: KeysShared, context: PolicyContext, aggregation: AggregationParameters) -> None:
        last_round, last_count, number = self._round_number, self.sum_count, aggregation.number
        self._round_number, self._next_step, self._aggregation = event.round, 1, aggregation
        self._cohort_size, self.sum_count = event.cohort, max(number, last_count + 1)
        require(event.round > last_round, "sum", f"it answered round {event.round} again, or after a later round")
        # A sum is counted before it is logged, so each crash may skip one sum number and one round.
        if not 0 < number - last_count <= event.round - last_round:
            raise CheckFailedError("sum", f"sums are miscounted: this one is numbered {number}, after {last_count}")
        sizes_fit = 2 * event.cohort // 3 < aggregation.threshold <= event.cohort <= len(set(context.roster)) + 1
        is_consistent = sizes_fit and 0 < aggregation.share <= 1
        require(is_consistent, "sum", "its threshold, share, cohort and roster do not fit together")
