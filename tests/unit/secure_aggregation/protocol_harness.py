"""Both sides of secure aggregation with real keys and no I/O. Every message is serialized and parsed."""

import os
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
from hypothesis import HealthCheck, settings

from carpool_core.identity.keys import DomainTag, PrivateKeys
from carpool_core.identity.party_certificate import PartyCertificate
from carpool_core.secure_aggregation import server
from carpool_core.secure_aggregation.client import AggregationClient, decrypt_sum
from carpool_core.secure_aggregation.encoding import VectorEncoding
from carpool_core.secure_aggregation.epoch import ParticipantParameters, SignedStatement
from carpool_core.secure_aggregation.handshake import HandshakeOffer, handle_handshake
from carpool_core.secure_aggregation.membership import EpochMembership, ParticipantIdentity, ReplayCounters
from carpool_core.secure_aggregation.messages import (
    ConsistencyCheckRequest,
    MaskedInputRequest,
    ShareKeysRequest,
    UnmaskRequest,
)
from carpool_core.secure_aggregation.participants import ClusterPoint
from carpool_core.transport.messages import (
    RefusalReason,
    RequestRefusedError,
    compute_digest,
    pack_record,
    require,
    unpack_record,
)

STUDY = "5" * 64
STATE = b"s" * 32
STEPS = ("share", "upload", "agree", "unmask")
SMALL_ENCODING = VectorEncoding(value_count=40, statistic_count=2)
THOROUGH = bool(os.environ.get("CARPOOL_THOROUGH"))


def build_settings(quick_count, thorough_count, **overrides):
    """Return deterministic Hypothesis settings, with `thorough_count` examples if CARPOOL_THOROUGH is set."""
    count = thorough_count if THOROUGH else quick_count
    return settings(
        max_examples=count, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck), **overrides
    )


@cache
def get_credentials(site_index):
    """Return the cached private keys and certificate of test site `site_index`."""
    keys = PrivateKeys.generate()
    return keys, PartyCertificate.issue(f"site-{site_index}", "site", keys)


def round_trip(message):
    """Return `message` after serializing and parsing it."""
    return unpack_record(type(message), pack_record(message))


@dataclass
class FakeSite:
    """A site with no response cache, so every replayed request reaches the protocol's own checks."""

    identity: ParticipantIdentity
    parameters: ParticipantParameters
    encoding: VectorEncoding
    values: np.ndarray
    statistics: np.ndarray
    proposed_seed: bytes
    point: ClusterPoint | None = None
    membership: EpochMembership | None = None
    counters: ReplayCounters = field(default_factory=ReplayCounters)
    client: AggregationClient | None = None

    @property
    def id(self):
        return self.identity.site

    def handle_request(self, request):
        """Return the response to `request`, or raise `RequestRefusedError`."""
        request, client = round_trip(request), self.client
        if isinstance(request, MaskedInputRequest | ConsistencyCheckRequest | UnmaskRequest):
            require(client and client.context.round == request.round, "not in this round", RefusalReason.SITTING_OUT)
        match request:
            case ShareKeysRequest():
                client = AggregationClient(self.identity, self.membership, request, self.encoding)
                result, self.client = client.share_keys(self.counters, "train"), client
            case MaskedInputRequest():
                result = client.mask_input(request, self.values, self.statistics)
            case ConsistencyCheckRequest():
                result = client.sign_survivors(request)
            case UnmaskRequest():
                result = client.unmask(request)
            case _:
                offer = HandshakeOffer(self.parameters, self.proposed_seed, self.point)
                result = handle_handshake(self.identity, self.membership, request, offer, self.counters)
        if isinstance(result.state, ReplayCounters):
            self.counters = result.state
        elif result.state:
            self.membership = result.state
        return round_trip(result.response)

    def respond(self, request):
        """Return the response to `request`, or a `Refusal` message."""
        try:
            return self.handle_request(request)
        except RequestRefusedError as refusal:
            return refusal.to_refusal(request)

    def restart(self):
        """Discard the in-memory round state and ephemeral keys, and reload the persisted state from JSON."""
        self.client, self.identity = None, replace(self.identity, ephemeral_keys={})
        self.counters = ReplayCounters.model_validate_json(self.counters.to_json())
        self.membership = self.membership and EpochMembership.model_validate_json(self.membership.to_json())

    def decrypt_sum(self, certificate, encrypted):
        return decrypt_sum(
            self.identity, self.membership, self.encoding, round_trip(certificate), round_trip(encrypted)
        )


class ProtocolHarness:
    """An orchestrator and its sites, sorted by id like any roster or cohort.

    `participants` is a list of `ParticipantParameters`, or a site count.
    """

    def __init__(self, participants, encoding=SMALL_ENCODING, seed=0):
        if isinstance(participants, int):
            participants = [ParticipantParameters(samples=1000 + 100 * index) for index in range(participants)]
        credentials = sorted(map(get_credentials, range(len(participants))), key=lambda pair: pair[1].id)
        self.cards = {card.id: card for _, card in credentials}
        self.ids, self.encoding, rng = tuple(self.cards), encoding, np.random.default_rng(seed)
        self.sites = [
            FakeSite(
                ParticipantIdentity(STUDY, card.id, keys, self.cards, {}),
                parameters,
                encoding,
                rng.uniform(-1, 1, encoding.value_count) * encoding.bound,
                rng.integers(-(2**40), 2**40, encoding.statistic_count) / 1024,
                rng.bytes(32),
            )
            for (keys, card), parameters in zip(credentials, participants, strict=True)
        ]
        self.by_id = {site.id: site for site in self.sites}
        self.epoch = self.round = 0
        self.responses = {}  # of the last protocol run, by step and site
        self.transcript = []  # every request and response of every run

    @classmethod
    def with_epoch(cls, *arguments, **options):
        """Create a harness and complete its first handshake."""
        harness = cls(*arguments, **options)
        assert harness.run_handshake()
        return harness

    def run_protocol(self, protocol, dropped=(), alter=lambda step, site, response: response):
        """Run `protocol` and return its result. Responses for (step, site) pairs in `dropped` are lost."""
        self.responses = {}
        try:
            while True:
                batch = next(protocol)
                responses = self.responses[batch.step] = {}
                for site, request in batch.requests.items():
                    response = responses[site] = self.by_id[site].respond(request)
                    self.transcript += request, response
                    if (batch.step, site) not in dropped:
                        batch.receive(site, alter(batch.step, site, response))
        except StopIteration as stop:
            return stop.value

    def run_handshake(self, roster=None, **options):
        """Run the next epoch's handshake; return its configuration, or None on failure."""
        self.epoch += 1
        protocol = server.run_handshake(STUDY, self.epoch, roster or self.ids, self.cards)
        self.epoch_config = self.run_protocol(protocol, **options)
        return self.epoch_config

    def build_request(self, cohort=None, **changes):
        """Return the next round's `ShareKeysRequest`, with fields overridden by `changes`."""
        self.round += 1
        fields = {"round": self.round, "epoch": self.epoch, "state": STATE, "query": b"query"} | changes
        return ShareKeysRequest(cohort=tuple(cohort or self.epoch_config.roster), **fields)

    def run_aggregation(self, request=None, **options):
        """Run one sum; return (certificate, encrypted sum), or None on failure."""
        protocol = server.run_aggregation(self.epoch_config, request or self.build_request(), self.encoding, self.cards)
        return self.run_protocol(protocol, **options)

    def assert_sum_correct(self, certificate, result):
        """Assert that `result` matches equation 2 of the paper, computed in plaintext over the survivors."""
        weights = dict(
            zip(certificate.invite.cohort, certificate.invite.get_context(self.epoch_config).weights, strict=True)
        )
        survivors = [self.by_id[site] for site in certificate.survivors]
        survivor_weight = sum(weights[site.id] for site in survivors)
        average = sum(weights[site.id] / survivor_weight * site.values for site in survivors)
        error_bound = len(survivors) * self.encoding.rounding_step / 2 * sum(weights.values()) / survivor_weight
        assert result.average.shape == average.shape
        assert np.abs(result.average - average).max(initial=0) <= error_bound * (1 + 1e-9)
        assert result.statistics.tolist() == sum(site.statistics for site in survivors).tolist()


def re_sign_statement(site, statement):
    """Return `statement` with a valid signature of `site`, whatever it declares."""
    signature = site.identity.keys.sign(DomainTag.STATEMENT, compute_digest(statement))
    return SignedStatement(statement=statement, signature=signature)


def build_input_request(shares, request, holder):
    """Return the `MaskedInputRequest` that delivers `shares` to `holder`."""
    index = request.cohort.index(holder)
    return MaskedInputRequest(
        round=request.round, peers={site: response.get_peer_share(index) for site, response in shares.items()}
    )
