"""Records that a site signs: the grant that approves a study, and the receipt that closes it."""

from datetime import datetime
from typing import ClassVar, Literal, Self

from carpool_core.common.serialization import Digest, FrozenModel, PartyId, serialize_signed_fields
from carpool_core.identity.keys import DomainTag, PrivateKeys
from carpool_core.identity.party_certificate import PartyCertificate
from carpool_core.study.bundle import compute_study_digest

type Approver = Literal["owner", "policy"]


class _SignedRecord(FrozenModel):
    """A record with a site's signature over the canonical JSON of its other fields."""

    domain_tag: ClassVar[DomainTag]

    version: Literal[1] = 1
    study: Digest
    site: PartyId
    time: datetime
    signature: bytes = b""

    def with_signature(self, keys: PrivateKeys) -> Self:
        """Return a copy that is signed with `keys`."""
        return self.replace(signature=keys.sign(self.domain_tag, serialize_signed_fields(self)))

    def verify_signer(self, card: PartyCertificate, study: str) -> bool:
        """Return whether the record names `card` and the digest `study`, and has a valid signature."""
        ids_match = (self.site, self.study) == (card.id, study)
        return ids_match and card.verify_signature(self.domain_tag, serialize_signed_fields(self), self.signature)


class Grant(_SignedRecord):
    """A site's approval of a study. `code`, `spec` and `start` are the digests of the study's parts."""

    domain_tag = DomainTag.GRANT

    orchestrator: PartyId
    approver: Approver
    renews: Digest | None = None  # an owner-approved study that differs from this one only in dates
    code: Digest
    spec: Digest
    start: Digest

    def verify_signer(self, card: PartyCertificate, study: str) -> bool:
        """Verify the signer, and that the digests of the three parts produce the digest `study`."""
        return super().verify_signer(card, study) and study == compute_study_digest(self.code, self.spec, self.start)


class Receipt(_SignedRecord):
    """A site's record of its participation in a study, with the head of its audit log."""

    domain_tag = DomainTag.RECEIPT

    sums: int  # number of sums that the site contributed to
    state: Digest | None  # the state that the site's final model was built from
    log_index: int
    log_hash: Digest
