"""Records and alters the packets on a test federation's relay. Decrypts them with every party's keys."""

from dataclasses import dataclass

from carpool_core.study.messages import AggregateNotification, AggregateReport
from carpool_core.transport.connection import connect_home
from carpool_core.transport.envelope import PacketCodec
from carpool_core.transport.messages import Message, Refusal, RefusalReason, unpack_record

UNKNOWN_STATE = bytes(32)


def list_inner_messages(message):
    """Return `message`, and then the first step of the next round if `message` carries it."""
    if isinstance(message, AggregateNotification) and message.next_round:
        return [message, message.next_round.build_request(message.certificate.invite, UNKNOWN_STATE)]
    if isinstance(message, AggregateReport) and message.next_shares:
        return [message, message.next_shares]
    return [message]


@dataclass(frozen=True)
class CapturedPacket:
    """One intercepted packet. `sender` and `recipient` are party names."""

    sender: str
    recipient: str
    message_type: type
    message: object  # None if the message has several chunks
    plaintext: bytes
    packet: bytes


class RelayInterceptor:
    """Calls `rule` for each packet. It returns replacement packets, or None to send the original."""

    def __init__(self, federation, rule=lambda packets: None):
        self.rule, self.packets, self.stored_objects = rule, [], []
        self._homes = {home.card.id: home for home in (federation.orchestrator, *federation.sites)}
        self._cards = {party: home.card for party, home in self._homes.items()}

    async def connect(self, home, wait):
        """Connect `home` to its relay, with `send` and `put_object` intercepted."""
        relay = await connect_home(home, wait)
        send, put_object = relay.send, relay.put_object

        async def intercept_send(recipient, packet, transient=False):
            self.packets.append(captured := self._decrypt_packet(home, self._homes[recipient], packet))
            replacements = self.rule(captured)
            for outgoing_packet in [packet] if replacements is None else replacements:
                await send(recipient, outgoing_packet, transient)

        async def intercept_put_object(key, packet):
            self.stored_objects.append(packet)
            await put_object(key, packet)

        relay.send, relay.put_object = intercept_send, intercept_put_object
        return relay

    def _decrypt_packet(self, sender, recipient, packet):
        chunk = PacketCodec(recipient.keys).decrypt_packet(packet, self._cards)
        message_type = Message.get_message_type(chunk.kind)
        message = unpack_record(message_type, chunk.content) if chunk.count == 1 else None
        return CapturedPacket(sender.card.name, recipient.card.name, message_type, message, chunk.content, packet)

    def filter_messages(self, message_type, sender=None):
        """Like `filter_packets`, but return messages, including those that another message carries."""
        packets = (captured for captured in self.packets if sender in (None, captured.sender))
        messages = (message for captured in packets for message in list_inner_messages(captured.message))
        return [message for message in messages if type(message) is message_type]

    def filter_packets(self, message_type, sender=None):
        """Return the captured packets of `message_type`, optionally only those from `sender`."""
        return [
            captured
            for captured in self.packets
            if captured.message_type is message_type and sender in (None, captured.sender)
        ]

    def get_refusal_codes(self):
        """Return the codes of all refusals but SITTING_OUT, which a slow site sends for a step of a dropped round."""
        return {packet.message.code for packet in self.filter_packets(Refusal)} - {RefusalReason.SITTING_OUT.name}


def build_one_shot_rule(message_type, recipient, action, round=None):
    """Return a rule that calls `action` once, before the first matching message is sent to `recipient`."""
    matches = []

    def apply_rule(captured):
        messages = list_inner_messages(captured.message)
        is_match = any(type(message) is message_type and round in (None, message.round) for message in messages)
        if is_match and captured.recipient == recipient and not matches:
            matches.append(captured)
            action()

    return apply_rule
