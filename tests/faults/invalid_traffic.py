"""Invalid traffic from a misbehaving party to the campaign's own sites and orchestrator."""

import random

from carpool_core.secure_aggregation.messages import MaskedInputResponse
from carpool_core.study.messages import CloseRequest, ReadinessResponse, StateRequest, get_initial_state_id
from carpool_core.transport.connection import connect_home
from carpool_core.transport.envelope import Chunk, PacketCodec
from carpool_core.transport.messages import SyftPayload
from carpool_core.transport.messenger import Messenger
from carpool_core.transport.relay import CHUNK_BYTES

FLOOD_MESSAGE_COUNT = 500  # per recipient


async def send_invalid_traffic(sender, recipients, study, traffic_kind, seed):
    """Send garbage, oversized messages or a flood, as `traffic_kind` selects, to each of `recipients`."""
    rng, relay = random.Random(seed), await connect_home(sender, True)
    messenger = Messenger(sender, relay)
    for card in recipients:
        if traffic_kind == "garbage":
            for _ in range(50):
                await relay.send(card.id, rng.randbytes(rng.choice([1, 81, 300, 70_000])))
                chunk = Chunk(study, rng.randrange(50), bytes(16), 0, 1, sender.log.get_head(), rng.randbytes(40))
                await relay.send(card.id, PacketCodec(sender.keys).encrypt_chunk(chunk, card))
                await messenger.send(card.id, study, SyftPayload(payload=rng.randbytes(200)))
        elif traffic_kind == "oversized messages":
            for kind, chunk_count in [
                (MaskedInputResponse.kind, 65_535),
                (MaskedInputResponse.kind, 400),
                (CloseRequest.kind, 2),
            ] * 3:
                chunk = Chunk(study, kind, rng.randbytes(16), 0, chunk_count, sender.log.get_head(), bytes(CHUNK_BYTES))
                await relay.send(card.id, PacketCodec(sender.keys).encrypt_chunk(chunk, card))
        else:
            messages = [
                StateRequest(state=get_initial_state_id(study), ephemeral_key=rng.randbytes(32)),
                CloseRequest(state=None),
                ReadinessResponse(config_fingerprint=""),
            ]
            outbounds = [messenger.encrypt_message(card.id, study, message) for message in messages]
            for _ in range(FLOOD_MESSAGE_COUNT):
                await messenger.send_packets(rng.choice(outbounds))
    await messenger.close()
