"""Rounds under loss, replay, reordering, restarts, and a malicious orchestrator with one colluding member.

With CARPOOL_THOROUGH=1 this runs thousands of schedules.
"""

from collections import Counter, defaultdict

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from carpool_core.identity.keys import DomainTag
from carpool_core.secure_aggregation import server
from carpool_core.secure_aggregation.hazmat.share_encryption import ENCRYPTED_SHARE_BYTES
from carpool_core.secure_aggregation.messages import (
    ConsistencyCheckRequest,
    ConsistencyCheckResponse,
    ShareKeysRequest,
    ShareKeysResponse,
    UnmaskRequest,
    UnmaskResponse,
    hash_survivors,
)
from carpool_core.transport.messages import RefusalReason, RequestRefusedError
from tests.unit.secure_aggregation.protocol_harness import STUDY, ProtocolHarness, build_input_request, build_settings

site_indices = st.integers(0, 5)
small_subsets = st.just(frozenset()) | st.frozensets(site_indices, max_size=2)
subsets = st.frozensets(site_indices)
history_offsets = st.integers(0, 40)
event_counts = Counter()


def pick_from_end(items, offset):
    return items[-1 - offset % len(items)]


def define_fault_rule(**strategies):
    """Define a rule followed by 0 to 3 honest steps, so that faults reach every step and sums complete."""

    def wrap_rule(inject):
        def run_rule(self, step_count, arguments):
            inject(self, **arguments)
            self.run_steps(step_count)

        run_rule.__name__ = inject.__name__
        return rule(step_count=st.sampled_from([2, 1, 0, 3]), arguments=st.fixed_dictionaries(strategies))(run_rule)

    return wrap_rule


class FaultScheduleMachine(RuleBasedStateMachine):
    harness = None  # until `set_up`; Hypothesis can call `teardown` first

    @initialize(size=st.integers(4, 6))
    def set_up(self, size):
        event_counts["schedules"] += 1
        self.harness = ProtocolHarness.with_epoch(size)
        self.colluder = self.harness.sites[-1]
        self.requests, self.responses, self.sums = [], [], []
        self.shares, self.signatures = defaultdict(dict), defaultdict(dict)
        self.signed_lists = defaultdict(list)  # by site and round
        self.disclosures = defaultdict(lambda: {"seed": set(), "key": set()})  # holders by context and owner
        self.unmasked_lists, self.thresholds = defaultdict(set), {}
        self.start_round()

    def select_sites(self, indices):
        return [site for index, site in enumerate(self.harness.ids) if index in indices]

    def exclude_sites(self, indices):
        return tuple(site for site in self.harness.ids if site not in self.select_sites(indices))

    def load_vectors(self, round_number):
        for index, site in enumerate(self.harness.sites):
            rng = np.random.default_rng([round_number, index])
            site.values, site.statistics = rng.uniform(-1, 1, 40), rng.integers(0, 1000, 2) / 8

    def send(self, recipient, request):
        """Deliver `request`, record what the response reveals to the orchestrator, and return it."""
        site = self.harness.by_id[recipient]
        self.load_vectors(request.round)
        peer_shares = dict(site.client._peer_shares) if site.client else {}
        response = site.respond(request)
        self.requests.append((recipient, request))
        self.responses.append((recipient, response))
        if isinstance(response, ShareKeysResponse):
            self.shares[request.round][recipient] = response
        elif isinstance(response, ConsistencyCheckResponse):
            self.signatures[request.round, request.survivors][recipient] = response.signature
            self.signed_lists[recipient, request.round].append(request.survivors)
        if isinstance(response, ConsistencyCheckResponse | UnmaskResponse) and response.shares:
            context = site.client.context
            self.thresholds[context.hash] = context.threshold
            if isinstance(response, UnmaskResponse):
                self.unmasked_lists[context.hash].add(self.signed_lists[recipient, request.round][-1])
            for owner, pair in peer_shares.items():
                for kind, share in (("seed", pair[:16]), ("key", pair[16:])):
                    if share in response.shares:
                        self.disclosures[context.hash, owner][kind].add(recipient)
            event_counts[f"shares in {type(response).__name__}"] += 1
        return response

    def start_round(self, cohort=None):
        harness = self.harness
        self.share_request = harness.build_request(cohort or harness.ids, epoch=harness.epoch_config.epoch.number)
        self.protocol = server.run_aggregation(
            harness.epoch_config, self.share_request, harness.encoding, harness.cards
        )
        self.batch = next(self.protocol)

    def decrypt_sum(self, site, certificate, encrypted):
        try:
            total = site.decrypt_sum(certificate, encrypted)
        except RequestRefusedError as refusal:
            if refusal.reason is RefusalReason.BAD_SUM:
                site.membership = site.membership.without_secrets()
                event_counts["MAC failures"] += 1
            return False
        self.load_vectors(certificate.invite.round)
        self.harness.assert_sum_correct(certificate, total)
        event_counts["sums decrypted"] += 1
        return True

    def run_steps(self, step_count, order=range(6), lost_requests=frozenset(), lost_responses=frozenset()):
        for _ in range(step_count):
            for index in order:
                for site in self.batch.requests.keys() & self.select_sites({index} - lost_requests):
                    response = self.send(site, self.batch.requests[site])
                    if index not in lost_responses:
                        self.batch.receive(site, response)
            lost_requests = lost_responses = frozenset()
            try:
                self.batch = next(self.protocol)
            except StopIteration as stop:
                if stop.value:
                    self.sums.append(stop.value)
                    self.decrypt_sum(pick_from_end(self.harness.sites, order[0]), *stop.value)
                self.start_round()

    @define_fault_rule(order=st.permutations(range(6)), lost_requests=small_subsets, lost_responses=small_subsets)
    def drop_and_reorder(self, order, lost_requests, lost_responses):
        self.run_steps(1, order, lost_requests, lost_responses)

    @define_fault_rule(excluded=site_indices)
    def restart_with_smaller_cohort(self, excluded):
        self.start_round(self.exclude_sites({excluded}))

    @precondition(lambda self: self.requests)
    @define_fault_rule(offset=history_offsets, redirect_index=st.none() | site_indices)
    def replay_request(self, offset, redirect_index):
        site, request = pick_from_end(self.requests, offset)
        site = site if redirect_index is None else pick_from_end(self.harness.ids, redirect_index)
        self.batch.receive(site, self.send(site, request))

    @precondition(lambda self: self.responses)
    @define_fault_rule(offset=history_offsets, renumbered=st.booleans())
    def replay_response(self, offset, renumbered):
        site, response = pick_from_end(self.responses, offset)
        self.batch.receive(site, response.replace(round=self.share_request.round) if renumbered else response)

    @define_fault_rule(index=site_indices)
    def restart_site(self, index):
        pick_from_end(self.harness.sites, index).restart()

    @define_fault_rule(skipped=small_subsets)
    def run_handshake(self, skipped):
        harness = self.harness
        harness.epoch += 1
        for batch in server.run_handshake(STUDY, harness.epoch, harness.ids, harness.cards):
            for site, request in batch.requests.items():
                if batch.step == "welcome":
                    harness.epoch_config = request.terms
                if batch.step != "welcome" or site not in self.select_sites(skipped):
                    batch.receive(site, self.send(site, request))

    @define_fault_rule(recipients=subsets, state=st.sampled_from([b"s", b"x"]), excluded=small_subsets)
    def send_conflicting_round(self, recipients, state, excluded):
        request = ShareKeysRequest(
            **dict(self.share_request) | {"state": state * 32, "cohort": self.exclude_sites(excluded)}
        )
        for site in self.select_sites(recipients):
            self.send(site, request)

    @define_fault_rule(recipients=subsets, hidden=small_subsets)
    def hide_peers(self, recipients, hidden):
        shares, size = (self.shares[self.share_request.round], ENCRYPTED_SHARE_BYTES * len(self.share_request.cohort))
        visible = {site: shares[site] for site in self.exclude_sites(hidden) if site in shares}
        for site in self.select_sites(recipients):
            if site in self.share_request.cohort and all(len(response.sealed) == size for response in visible.values()):
                self.send(site, build_input_request(visible, self.share_request, site))

    @define_fault_rule(
        first_group=subsets, missing=st.tuples(small_subsets, small_subsets), mixed=st.booleans(), early=st.booleans()
    )
    def send_conflicting_survivor_lists(self, first_group, missing, mixed, early):
        self.run_steps({"share": 2, "upload": 1}.get(self.batch.step, 0))
        round_number, lists = (self.share_request.round, [self.exclude_sites(survivors) for survivors in missing])
        for index, site in enumerate(self.harness.ids):
            site_list = lists[index not in first_group]
            self.send(
                site,
                ConsistencyCheckRequest(round=round_number, survivors=site_list, unmask=early and index in first_group),
            )
        client, signatures = self.colluder.client, {}
        for survivors in lists:
            signatures = (signatures if mixed else {}) | self.signatures[round_number, survivors]
            if client and self.colluder.id in survivors:
                survivors_hash = hash_survivors(client.context, survivors)
                signatures[self.colluder.id] = self.colluder.identity.keys.sign(DomainTag.SURVIVORS, survivors_hash)
            for site in self.harness.ids:
                if survivors in self.signed_lists[site, round_number]:
                    self.send(site, UnmaskRequest(round=round_number, signatures=signatures))
        event_counts["conflicting survivor lists"] += 1

    @precondition(lambda self: self.sums)
    @define_fault_rule(index=site_indices, certificate=history_offsets, encrypted=history_offsets)
    def send_mismatched_sum(self, index, certificate, encrypted):
        site = pick_from_end(self.harness.sites, index)
        self.decrypt_sum(site, pick_from_end(self.sums, certificate)[0], pick_from_end(self.sums, encrypted)[1])

    @invariant()
    def check_one_survivor_list_per_round(self):
        assert all(len(lists) <= 1 for lists in [*self.signed_lists.values(), *self.unmasked_lists.values()])

    @invariant()
    def check_no_site_discloses_both_shares(self):
        assert not any(holders["seed"] & holders["key"] for holders in self.disclosures.values())

    @invariant()
    def check_seed_and_key_never_both_recoverable(self):
        for (context, _), holders in self.disclosures.items():
            assert min(len(sites | {self.colluder.id}) for sites in holders.values()) < self.thresholds[context]

    def teardown(self):
        """Assert that a round succeeds after one new handshake, whatever faults preceded it."""
        if self.harness:
            harness = self.harness
            assert harness.run_handshake(harness.ids)
            self.load_vectors(harness.round + 1)
            assert self.decrypt_sum(harness.sites[0], *harness.run_aggregation())


@pytest.mark.usefixtures("cached_signature_checks")
def test_invariants_hold_under_all_fault_schedules():
    event_counts.clear()
    run_state_machine_as_test(FaultScheduleMachine, settings=build_settings(50, 2000, stateful_step_count=10))
    print(dict(event_counts))
    assert event_counts["sums decrypted"] > event_counts["schedules"]  # teardown decrypts one per schedule
    assert event_counts["conflicting survivor lists"]
    for response_type in (ConsistencyCheckResponse, UnmaskResponse):
        assert event_counts[f"shares in {response_type.__name__}"]
