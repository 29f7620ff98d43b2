import json
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from carpool_core.errors import CarpoolError
from carpool_core.identity.keys import DomainTag, PrivateKeys, seal_content
from carpool_core.identity.party_certificate import MAX_CARD_BYTES, PartyCertificate, read_card
from tests.support.mutation_strategies import mutate_bytes, mutate_one_value
from tests.unit.secure_aggregation.protocol_harness import build_settings

KEYS = PrivateKeys.generate()
CARD = PartyCertificate.issue("ann", "site", KEYS, b"bundle")


@pytest.fixture(scope="module")
def card_reader(tmp_path_factory):
    path = tmp_path_factory.mktemp("cards") / "card.json"

    def read_content(content):
        path.write_bytes(content)
        return read_card(path)

    return read_content


def test_card_is_read_with_bom_and_crlf(card_reader):
    assert card_reader(b"\xef\xbb\xbf" + CARD.to_json().replace(b"\n", b"\r\n")) == CARD
    assert CARD.fingerprint.replace("-", "") == CARD.id


@pytest.mark.parametrize("field", sorted(PartyCertificate.model_fields.keys() - {"version"}))
def test_card_with_modified_field_is_rejected(card_reader, field):
    keys = PrivateKeys.generate()
    other_card = PartyCertificate.issue("bob", "orchestrator", keys).issue_successor(keys, keys.generate_successor())
    with pytest.raises(CarpoolError, match="not a card"):
        card_reader(CARD.replace(**{field: getattr(other_card, field)}).to_json())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CARD.replace(signature=bytes(64)).to_json().replace(b'"version": 1', b'"version": 3'), "later carpool"),
        (KEYS.to_json(), "not a card"),
        (b"[" * 20_000, "not a card"),
        (b" " * MAX_CARD_BYTES + CARD.to_json(), "larger than"),
    ],
    ids=["later", "private keys", "nested", "large"],
)
def test_invalid_card_file_reports_its_cause(card_reader, content, message):
    with pytest.raises(CarpoolError, match=message):
        card_reader(content)


def test_card_with_degenerate_sealing_key_is_rejected():
    keys = SimpleNamespace(
        signing_key=KEYS.signing_key, sealing_key=bytes(32), relay_key=KEYS.relay_key, sign=KEYS.sign
    )
    with pytest.raises(ValueError, match="sealing_key is a degenerate"):
        PartyCertificate.issue("ann", "site", keys)


@build_settings(200, 20_000)
@given(st.data())
def test_mutated_card_is_rejected_or_unchanged(card_reader, data):
    mutated = mutate_one_value(CARD.model_dump(mode="json"))
    content = data.draw(
        mutate_bytes(CARD.to_json()) | mutated.map(lambda fields: json.dumps(fields, default=str).encode())
    )
    try:
        assert card_reader(content) == CARD
    except CarpoolError as error:
        assert str(error).isprintable()


def test_signatures_and_seals_are_domain_separated():
    signature, sealed = (KEYS.sign(DomainTag.EPOCH, b"x"), seal_content(CARD.sealing_key, DomainTag.EPOCH, b"to", b"x"))
    assert [domain for domain in DomainTag if CARD.verify_signature(domain, b"x", signature)] == [DomainTag.EPOCH]
    assert [domain for domain in DomainTag if KEYS.unseal(domain, b"to", sealed)] == [DomainTag.EPOCH]
    assert KEYS.unseal(DomainTag.EPOCH, b"other", sealed) is None
    assert PrivateKeys.generate().unseal(DomainTag.EPOCH, b"to", sealed) is None


def test_repr_hides_keys_and_pseudonyms_differ_by_party():
    assert f"{KEYS!r}{KEYS}" == "PrivateKeys()"
    assert KEYS.pseudonymize("a") == KEYS.pseudonymize("a") != KEYS.pseudonymize("b")
    assert KEYS.pseudonymize("a") != PrivateKeys.generate().pseudonymize("a")
