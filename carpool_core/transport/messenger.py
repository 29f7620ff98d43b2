"""The messenger: the only path by which a party sends bytes to a relay or receives them."""

import asyncio
import hashlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace

from carpool_core.errors import CarpoolError
from carpool_core.identity.audit_events import PacketsDropped
from carpool_core.identity.home import PartyHome
from carpool_core.identity.party_certificate import PartyCertificate
from carpool_core.identity.rollback_detection import RollbackDetector
from carpool_core.transport import card_updates, chunking
from carpool_core.transport.envelope import NO_STUDY, Chunk, InvalidPacketError, PacketCodec, get_key_id
from carpool_core.transport.messages import MAX_LARGE_MESSAGE_BYTES, Message, pack_record, unpack_record
from carpool_core.transport.relay import CHUNK_BYTES, Relay
from carpool_core.transport.transfers import LARGE_TRANSFER_BYTES, TransferProgress, TransferTracker, UploadKey
from carpool_core.transport.witnessed_heads import WitnessedHeads, WitnessNotice

_DROP_LOG_INTERVAL_SECONDS = 60  # rate limit, so that invalid packets cannot fill the log
_MAX_UNLOGGED_HEADS = 1024
MAX_TRANSIENT_BYTES = 4_000_000  # larger bursts are stored in the mailbox until the recipient pulls them


@dataclass(frozen=True)
class InboundMessage:
    """An authenticated message. Its last packet stays on the relay until `acknowledge` is awaited."""

    sender: str
    study: str
    message: Message
    size: int  # bytes on the relay, with packet overhead
    acknowledge: Callable[[], Awaitable[None]]


@dataclass(frozen=True)
class OutboundMessage:
    """The encrypted packets of one message, which can be sent repeatedly."""

    recipient: str
    packets: tuple[bytes, ...]
    transient: bool = False
    upload_key: UploadKey | None = None  # set if the message is large
    requires_trust: bool = True  # False only for a notice that must reach a party that is no longer trusted

    @property
    def size(self) -> int:
        """Total bytes of the packets."""
        return sum(map(len, self.packets))


class Messenger:
    """Exchanges encrypted messages with the home's trusted parties over an untrusted relay."""

    def __init__(self, home: PartyHome, relay: Relay) -> None:
        self.relay, self._log, self._trust_store = relay, home.log, home.trusted
        self._codec = PacketCodec(home.keys)
        self._assembler = chunking.ChunkAssembler(home.root)
        self._witnessed_heads, self._rollback_detector = WitnessedHeads(home.root), RollbackDetector(home)
        self._card_updater = card_updates.CardUpdater(home, relay)
        self._drop_counts: Counter[str] = Counter()
        self._next_drop_log_at = 0.0
        self.transfers = TransferTracker()
        self.trusted_parties = home.trusted.load_cards()
        self.reconnect_count = 0  # transient packets may have been lost before each reconnection

    def reload_trusted_parties(self) -> None:
        """Reread `trusted_parties` from the home."""
        self.trusted_parties = self._trust_store.load_cards()

    def record_reconnect(self) -> None:
        """Increment `reconnect_count`, which tells senders to resend."""
        self.reconnect_count += 1

    def encrypt_message(self, recipient: str, study: str, message: Message, sender_count: int = 1) -> OutboundMessage:
        """Encrypt `message` with this party's log head. An untrusted `recipient` gets no packets.

        `sender_count` is the number of parties that send `recipient` such a message concurrently; it decides
        whether the packets can be transient. Raise CarpoolError if the encoding exceeds `message.max_bytes`.
        """
        if (card := self.trusted_parties.get(recipient)) is None:
            return OutboundMessage(recipient, ())
        return self._encrypt_for_card(card, study, message, sender_count)

    def encrypt_notice(self, card: PartyCertificate, message: Message) -> OutboundMessage:
        """Encrypt `message` for `card`, even if it is no longer trusted. Pass only a message that holds no data."""
        return replace(self._encrypt_for_card(card, NO_STUDY, message, 1), requires_trust=False)

    def _encrypt_for_card(
        self, card: PartyCertificate, study: str, message: Message, sender_count: int
    ) -> OutboundMessage:
        recipient, content = card.id, pack_record(message)
        if len(content) > message.max_bytes:  # the recipient would drop it on every resend
            raise CarpoolError(
                f"A message of {len(content):,} bytes is over the limit of {message.max_bytes:,}",
                "Use a smaller model or fewer sites",
            )
        if not message.transient:  # the log entry at the end of a sum records the observed heads
            self._log.flush()
        head, parts = self._log.get_head(), chunking.split_chunks(content)
        message_id = chunking.compute_message_id(content) if len(parts) > 1 else bytes(16)
        self._rollback_detector.record_own_head(head)
        witnessed = self._witnessed_heads.get_head(recipient)
        chunks = (
            Chunk(study, message.kind, message_id, index, len(parts), head, part, witnessed)
            for index, part in enumerate(parts)
        )
        transient = message.transient and len(content) * sender_count <= MAX_TRANSIENT_BYTES
        packets = tuple(self._codec.encrypt_chunk(chunk, card) for chunk in chunks)
        upload_key = UploadKey(recipient, study, message.kind, message.round, len(content))
        return OutboundMessage(
            recipient, packets, transient, upload_key if len(content) >= LARGE_TRANSFER_BYTES else None
        )

    async def send_packets(self, outbound: OutboundMessage, *, resend: bool = False) -> int:
        """Send `outbound` and return its size, or 0 if its recipient is untrusted or it is a duplicate upload.

        With `resend`, the packets are never transient, because the recipient may be disconnected.
        """
        key = outbound.upload_key
        is_allowed = outbound.recipient in self.trusted_parties or not outbound.requires_trust
        if not is_allowed or (key and self.transfers.is_duplicate(key)):
            return 0
        with self.transfers.track_upload(key) if key else nullcontext():
            if key and self.transfers.is_uplink_slow:  # the first chunk would be a late sign of progress
                await self.send(key.recipient, key.study, TransferProgress())
            for packet in outbound.packets:
                await self.relay.send(outbound.recipient, packet, outbound.transient and not resend)
                if key and not (resend or outbound.transient):  # those are also sent to a dead peer
                    self.transfers.record_progress(key.recipient, key.study)
        return outbound.size

    async def send(self, recipient: str, study: str, message: Message) -> None:
        """Encrypt `message` and send it once. Delivery is not guaranteed."""
        await self.send_packets(self.encrypt_message(recipient, study, message))

    async def receive_messages(self) -> AsyncIterator[InboundMessage]:
        """Yield complete messages from trusted parties. Invalid packets are counted, logged and deleted.

        Raise AuditLogWriteError if a packet proves that the home is an earlier copy.
        """
        async for delivery in self.relay.receive_packets():
            try:
                inbound = await self._process_packet(delivery.packet, delivery.acknowledge)
            except InvalidPacketError as error:
                if error.sender is None:
                    await self._card_updater.return_card(delivery.packet, self.trusted_parties)
                sender_suffix = f" ({self.trusted_parties[error.sender].name})" if error.sender else ""
                self._drop_counts[f"{error}{sender_suffix}"] += 1
                if time.monotonic() >= self._next_drop_log_at:
                    self._log_dropped_packets()
                inbound = None
            while self._codec.outdated_senders:
                await self._card_updater.send_own_card(self._codec.outdated_senders.pop())
            if inbound:
                yield inbound
            else:
                await delivery.acknowledge()

    async def _process_packet(self, packet: bytes, acknowledge: Callable[[], Awaitable[None]]) -> InboundMessage | None:
        if card_updates.is_card_packet(packet):
            if self._card_updater.process_packet(packet, self.trusted_parties):
                self.reload_trusted_parties()
            return None
        chunk = self._codec.decrypt_packet(packet, self.trusted_parties)
        sender = self.trusted_parties[chunk.head.party]
        if self._witnessed_heads.discard_stolen_head(sender):
            self._log.reset_observed_head(sender.id)
        if chunk.witnessed_head:
            self._rollback_detector.check_witnessed_head(chunk.witnessed_head, sender.name)
        if chunk.kind == WitnessNotice.kind:
            return None
        if self._witnessed_heads.is_notice_due(chunk.head, get_key_id(packet)):
            await self.send(chunk.head.party, NO_STUDY, WitnessNotice())
        try:
            message_type = Message.get_message_type(chunk.kind)
            content = self._assembler.add_chunk(chunk, message_type.max_bytes)
            message = None if content is None else unpack_record(message_type, content)
        except ValueError:
            raise InvalidPacketError("a malformed or oversized message", chunk.head.party) from None
        except OSError:
            raise InvalidPacketError("a large message for which there was no room", chunk.head.party) from None
        if isinstance(message, TransferProgress):
            self.transfers.record_progress(chunk.head.party, chunk.study)
            return None
        if content is None or message is None:
            if chunk.index == 0:
                self.transfers.start_transfer(chunk.head.party, chunk.study)
            await self._report_progress(chunk.head.party, chunk.study)
            return None
        if len(content) >= LARGE_TRANSFER_BYTES:
            self.transfers.end_transfer(chunk.head.party, chunk.study)
        if message.logs_head:
            self._log.observe_head(chunk.head)
        self._witnessed_heads.add_head(chunk.head)
        if self._log.pending_head_count >= _MAX_UNLOGGED_HEADS:
            self._log.flush()
        size = len(content) + chunk.count * (len(packet) - len(chunk.content))
        return InboundMessage(chunk.head.party, chunk.study, message, size, acknowledge)

    async def _report_progress(self, peer: str, study: str) -> None:
        """Record a part received from `peer`. If the download is slow, tell `peer`, which cannot see it."""
        if self.transfers.record_progress(peer, study):
            await self.send(peer, study, TransferProgress())

    def _log_dropped_packets(self) -> None:
        self._next_drop_log_at = time.monotonic() + _DROP_LOG_INTERVAL_SECONDS
        if self._drop_counts:
            self._log.append(PacketsDropped(packets=dict(self._drop_counts)))
            self._drop_counts.clear()

    async def put_object(self, study: str, content: bytes) -> None:
        """Store `content` on the relay as is, so pass only ciphertext. A signed message carries its hash."""
        for index, part in enumerate(chunking.split_chunks(content)):
            await self.relay.put_object(f"{study}-{index}", part)

    async def get_object(self, owner: str, study: str, size: int, content_hash: bytes) -> bytes | None:
        """Return the `size` bytes that `owner` stored for `study`, or None unless their SHA-256 matches."""
        indices = range(-(-min(size, MAX_LARGE_MESSAGE_BYTES) // CHUNK_BYTES))
        self.transfers.start_transfer(owner, study)

        async def download_part(index: int) -> bytes | None:
            if part := await self.relay.get_object(owner, f"{study}-{index}"):
                await self._report_progress(owner, study)
            return part

        parts = await asyncio.gather(*map(download_part, indices))
        self.transfers.end_transfer(owner, study)
        content = b"".join(part or b"" for part in parts)
        return content if hashlib.sha256(content).digest() == content_hash else None

    async def delete_object(self, study: str, size: int) -> None:
        """Delete this party's object of `size` bytes for `study`."""
        for index in range(-(-size // CHUNK_BYTES)):
            await self.relay.delete_object(f"{study}-{index}")

    async def close(self) -> None:
        """Close the relay, and log pending drop counts and observed heads."""
        self._assembler.close()
        await self.relay.close()
        self._log_dropped_packets()
        self._log.flush()
        self._witnessed_heads.save()
