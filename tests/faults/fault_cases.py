"""The fault cases of the campaign. Each runs against its own study."""

import random
from dataclasses import dataclass

# The class names of each step's request and response.
HANDSHAKE_MESSAGES = [
    ("StatementRequest", "StatementResponse"),
    ("KeyGenerationRequest", "KeyGenerationResponse"),
    ("JoinEpochRequest", "JoinEpochResponse"),
]
ROUND_MESSAGES = [
    ("ShareKeysRequest", "ShareKeysResponse"),
    ("MaskedInputRequest", "MaskedInputResponse"),
    ("ConsistencyCheckRequest", "ConsistencyCheckResponse"),
    ("UnmaskRequest", "UnmaskResponse"),
    ("AggregateNotification", "AggregateReport"),
]
CLOSING_MESSAGES = [("FinalizeRequest", "FinalizeResponse"), ("CloseRequest", "CloseResponse")]
PACKET_FAULTS = ["lose", "delay", "repeat", "reorder", "corrupt"]
# Actions that kill the party and then change its home, with the row label of each.
MAINTENANCE_ACTIONS = {"restore": "restore", "rotate keys": "rotate the keys of", "jump clock": "jump the clock of"}
INVALID_TRAFFIC_KINDS = ["garbage", "oversized messages", "a flood"]


@dataclass(frozen=True)
class Fault:
    """An `action` that is triggered when `party` reaches `phase` of `message` in `round` (None: any)."""

    kind: str  # row label in the result table
    action: str
    party: str = "site"  # the party that triggers it: site, dealer or orchestrator
    message: str = "MaskedInputRequest"
    phase: str = "received"  # or another value of `party_process.Phase`
    round: int | None = 2
    topology: str = "one server"  # or cluster, namespaces, small disk, proxies
    seed: int = 0

    def __str__(self):
        trigger = f"when the {self.party} has {self.phase} {self.message}"
        return f"{self.kind}, {trigger} (round {self.round}, seed {self.seed})"


def _iter_injection_points(party, round):
    for request, response in HANDSHAKE_MESSAGES + ROUND_MESSAGES + CLOSING_MESSAGES:
        if (party, request) != ("site", "KeyGenerationRequest"):
            incoming, outgoing = (response, request) if party == "orchestrator" else (request, response)
            round_number = round if (request, response) in ROUND_MESSAGES else None
            for message, phase in [(incoming, "received"), (outgoing, "encrypted"), (outgoing, "sent")]:
                yield {"party": party, "message": message, "phase": phase, "round": round_number}


def list_all_faults(seed):
    """Return every fault case, each with its own seed derived from `seed`."""
    faults = []
    for round in (1, 2):
        for party, description in [
            ("site", "a site"),
            ("dealer", "the key dealer"),
            ("orchestrator", "the orchestrator"),
        ]:
            faults += [
                {"kind": f"kill {description}", "action": "kill party"} | point
                for point in _iter_injection_points(party, round)
            ]
        faults += [
            {"kind": "kill the relay", "action": "kill relay"} | point
            for point in _iter_injection_points("orchestrator", round)
        ]
    for action in PACKET_FAULTS * 2:
        faults.append({"kind": f"{action} messages", "action": action})
    for traffic_kind in INVALID_TRAFFIC_KINDS:
        for sender in ("a trusted party", "an untrusted party"):
            faults.append({"kind": f"{traffic_kind} from {sender}", "action": "send invalid traffic"})
    for request, _ in ROUND_MESSAGES:
        faults.append(
            {"kind": "stop a node of the cluster", "action": "kill relay", "topology": "cluster", "message": request}
        )
        faults.append({"kind": "cut a site's link", "action": "cut link", "topology": "namespaces", "message": request})
        faults.append(
            {"kind": "fill a site's disk", "action": "fill disk", "topology": "small disk", "message": request}
        )
    for party, description in [("site", "a site"), ("orchestrator", "the orchestrator")]:
        for request, response in (ROUND_MESSAGES[0], ROUND_MESSAGES[1], ROUND_MESSAGES[-1]):
            point = {"party": party, "message": request if party == "site" else response}
            faults += [
                {"kind": f"{label} {description}", "action": action} | point
                for action, label in MAINTENANCE_ACTIONS.items()
            ]
            faults.append(
                {"kind": f"slow the link of {description}", "action": "slow link", "topology": "proxies"} | point
            )
    rng = random.Random(seed)
    return [Fault(**fields, seed=rng.randrange(10**6)) for fields in faults]


def list_quick_faults(seed):
    """Return one randomly chosen fault of each kind."""
    faults = list_all_faults(seed)
    random.Random(seed).shuffle(faults)
    return list({fault.kind: fault for fault in faults}.values())
