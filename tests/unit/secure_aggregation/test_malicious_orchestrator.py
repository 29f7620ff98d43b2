"""A malicious orchestrator, alone or colluding with members, can neither read an input nor alter a sum."""

from contextlib import suppress
from itertools import combinations

import numpy as np
import pytest

from carpool_core.identity.keys import DomainTag
from carpool_core.secure_aggregation.encoding import VectorEncoding
from carpool_core.secure_aggregation.hazmat import bfv, shamir
from carpool_core.secure_aggregation.hazmat.bfv import PRIME, SLOTS_PER_BLOCK
from carpool_core.secure_aggregation.hazmat.ephemeral_keys import EphemeralKey
from carpool_core.secure_aggregation.hazmat.homomorphic_mac import MAC_SLOTS
from carpool_core.secure_aggregation.hazmat.masks import MaskAccumulator
from carpool_core.secure_aggregation.hazmat.share_encryption import decrypt_shares, encrypt_shares
from carpool_core.secure_aggregation.messages import (
    ConsistencyCheckRequest,
    EncryptedSum,
    ShareKeysResponse,
    UnmaskRequest,
    build_key_binding,
    hash_survivors,
)
from carpool_core.transport.messages import Refusal, RefusalReason, RequestRefusedError
from tests.unit.secure_aggregation.protocol_harness import ProtocolHarness, build_input_request


def run_share_step(cohort_size):
    harness = ProtocolHarness.with_epoch(cohort_size)
    share_request = harness.build_request()
    return harness, share_request, {site.id: site.handle_request(share_request) for site in harness.sites}


def run_input_step(cohort_size):
    harness, share_request, shares = run_share_step(cohort_size)
    for site in harness.sites:
        site.handle_request(build_input_request(shares, share_request, site.id))
    return harness


def sign_survivors(site, survivors):
    return site.handle_request(ConsistencyCheckRequest(round=1, survivors=tuple(survivors))).signature


def decrypt_and_unmask(harness, site, upload, peer_keys):
    """Decrypt `upload` and subtract its self mask and its pairwise masks with `peer_keys`."""
    client = site.client
    masks = MaskAccumulator(client.context.hash, harness.encoding.slot_count)
    masks.add_self_mask(client._seed)
    masks.add_pairwise_masks(client._key_seed, client.context.cohort_indices[site.id], peer_keys)
    slots = site.membership.key.cipher.decrypt(upload.blocks)
    return ((slots + PRIME - masks.get_total()) % PRIME)[:-MAC_SLOTS]


def encode_plaintext(harness, site):
    return harness.encoding.encode(site.values, site.client.context.get_weight_fraction([site.id]), site.statistics)


def is_noise(slots):
    counts = np.bincount((slots * 16 // PRIME).astype(int), minlength=16)
    # chi-square; fails by chance 1 in 10**10
    return ((counts - counts.mean()) ** 2 / counts.mean()).sum() < 80


def test_sum_is_uniform_without_the_key():
    harness = ProtocolHarness.with_epoch(3)
    _, encrypted = harness.run_aggregation()
    assert is_noise(bfv.BfvCipher(bfv.generate_secret_key()).decrypt(encrypted.blocks))
    assert not is_noise(harness.sites[0].membership.key.cipher.decrypt(encrypted.blocks))


@pytest.mark.parametrize(("cohort_size", "colluder_count"), [(3, 1), (4, 1), (7, 2), (9, 4)])
def test_colluders_learn_only_the_sum_of_honest_inputs(cohort_size, colluder_count):
    harness = ProtocolHarness.with_epoch(cohort_size)
    harness.run_aggregation()
    keys = {index: response.round_key for index, response in enumerate(harness.responses["share"].values())}
    colluder_keys, honest = ({index: keys[index] for index in range(colluder_count)}, harness.sites[colluder_count:])
    uploads, cipher = harness.responses["upload"], harness.sites[0].membership.key.cipher
    assert all(is_noise(cipher.decrypt(uploads[site.id].blocks)) for site in honest)

    residuals = [decrypt_and_unmask(harness, site, uploads[site.id], colluder_keys) for site in honest]
    for count in range(1, len(honest)):
        assert all(is_noise(sum(subset) % PRIME) for subset in combinations(residuals, count))
    assert np.array_equal(sum(residuals) % PRIME, sum(encode_plaintext(harness, site) for site in honest) % PRIME)


def test_late_upload_stays_masked_after_pairwise_masks_are_revealed():
    harness = ProtocolHarness.with_epoch(4)
    late = harness.sites[3]
    assert harness.run_aggregation(dropped={("upload", late.id)})
    client, masks = late.client, MaskAccumulator(late.client.context.hash, SLOTS_PER_BLOCK)
    holder_shares = {index: [harness.responses["unmask"][harness.ids[index]].shares[48:]] for index in range(3)}
    assert shamir.combine_shares(holder_shares) == [client._key_seed]
    keys = {index: response.round_key for index, response in enumerate(harness.responses["share"].values())}
    masks.add_pairwise_masks(client._key_seed, 3, keys)
    slots = late.membership.key.cipher.decrypt(harness.responses["upload"][late.id].blocks)
    assert is_noise((slots + PRIME - masks.get_total()) % PRIME)


# X25519 ignores the top bit, so a check for distinct keys would not help
@pytest.mark.parametrize("top_bit", [0, 128])
def test_copied_round_key_cancels_no_mask(top_bit):
    harness, share_request, shares = run_share_step(3)
    honest, victim, impersonator = harness.sites
    *rest, last = shares[honest.id].round_key
    shares[impersonator.id] = build_shares_with_key(impersonator, bytes([*rest, last | top_bit]))
    upload = victim.handle_request(build_input_request(shares, share_request, victim.id))
    assert is_noise(decrypt_and_unmask(harness, victim, upload, {}))


def build_shares_with_key(site, round_key):
    context, sender_key = site.client.context, EphemeralKey()
    binding = build_key_binding(context, site.id, round_key, sender_key.public_key)
    return ShareKeysResponse(
        round=context.round,
        round_key=round_key,
        sealing_key=sender_key.public_key,
        signature=site.identity.keys.sign(DomainTag.ROUND_KEY, binding),
        sealed=b"".join(
            encrypt_shares(sender_key, site.membership.terms.ephemeral_keys[holder], binding, index, bytes(32))
            for holder, index in context.cohort_indices.items()
        ),
    )


def test_degenerate_round_key_is_rejected():
    harness, share_request, shares = run_share_step(3)
    shares[harness.ids[2]] = build_shares_with_key(harness.sites[2], bytes(32))
    with pytest.raises(RequestRefusedError, match="degenerate"):
        harness.sites[0].handle_request(build_input_request(shares, share_request, harness.ids[0]))


def test_share_decrypts_only_for_its_holder():
    harness, _, shares = run_share_step(3)
    share, context = shares[harness.ids[0]].get_peer_share(1), harness.sites[0].client.context
    binding = build_key_binding(context, harness.ids[0], share.round_key, share.sealing_key)
    results = [
        decrypt_shares(site.identity.ephemeral_keys[1], share.sealing_key, binding, 1, share.sealed)
        for site in harness.sites
    ]
    assert [result is not None for result in results] == [False, True, False]


def test_shares_below_threshold_do_not_recover_the_secret():
    secret = shamir.generate_secret()
    shares = shamir.split_secret(secret, 4, 6)
    for count in range(1, 7):
        for holders in combinations(range(6), count):
            assert (shamir.combine_shares({holder: [shares[holder]] for holder in holders}) == [secret]) == (count >= 4)


def add_ciphertexts(*uploads, offset=0):
    total = bfv.CiphertextAccumulator(len(uploads[0]) * SLOTS_PER_BLOCK)
    for blocks in uploads:
        total.add(blocks)
    return total.subtract_masks(np.zeros(len(uploads[0]) * SLOTS_PER_BLOCK, np.uint64) + np.uint64(offset))


def build_slot_alteration(slot_index):
    return lambda blocks, earlier: add_ciphertexts(blocks, offset=np.arange(3 * SLOTS_PER_BLOCK) == slot_index)


ALTERATIONS = {
    "the first slot": build_slot_alteration(0),
    "a slot of padding": build_slot_alteration(3 * SLOTS_PER_BLOCK - MAC_SLOTS - 1),
    "the MAC": build_slot_alteration(3 * SLOTS_PER_BLOCK - 1),
    "two segments, by opposite amounts": lambda blocks, earlier: add_ciphertexts(
        blocks, offset=np.bincount([5, 1029], [1, PRIME - 1], 3 * SLOTS_PER_BLOCK).astype(np.uint64)
    ),
    "every slot": lambda blocks, earlier: add_ciphertexts(blocks, offset=1),
    "doubled": lambda blocks, earlier: add_ciphertexts(blocks, blocks),
    "an earlier sum": lambda blocks, earlier: earlier,
    "plus an earlier sum": lambda blocks, earlier: add_ciphertexts(blocks, earlier),
    "one earlier block": lambda blocks, earlier: (*blocks[:2], earlier[2]),
    "blocks swapped": lambda blocks, earlier: (blocks[1], blocks[0], blocks[2]),
    "a block omitted": lambda blocks, earlier: blocks[1:],
    "a block appended": lambda blocks, earlier: (*blocks, blocks[-1]),
    "a block truncated": lambda blocks, earlier: (blocks[0][:-1], *blocks[1:]),
    "no blocks": lambda blocks, earlier: (),
}


@pytest.fixture(scope="module")
def two_sums():
    harness = ProtocolHarness.with_epoch(4, VectorEncoding(value_count=9000))
    return harness, harness.run_aggregation(), harness.run_aggregation()


@pytest.mark.parametrize("case", ALTERATIONS)
def test_altered_sum_fails_mac_check(two_sums, case):
    harness, (_, earlier), (certificate, encrypted) = two_sums
    harness.assert_sum_correct(
        certificate, harness.sites[0].decrypt_sum(certificate, EncryptedSum(blocks=add_ciphertexts(encrypted.blocks)))
    )
    with pytest.raises(RequestRefusedError) as refusal:
        harness.sites[0].decrypt_sum(
            certificate, EncryptedSum(blocks=ALTERATIONS[case](encrypted.blocks, earlier.blocks))
        )
    assert refusal.value.reason is RefusalReason.BAD_SUM


@pytest.mark.parametrize("case", ["replayed", "twice", "another site's", "a wrong share"])
def test_sum_of_substituted_uploads_fails_mac_check(case):
    harness = ProtocolHarness.with_epoch(4)
    harness.run_aggregation()
    old_uploads, target = harness.responses["upload"], harness.ids[1]

    def alter_response(step, site, response):
        if site != target or step != ("agree" if case == "a wrong share" else "upload"):
            return response
        if step == "agree":
            return response.replace(shares=bytes(16) + response.shares[16:])
        substitutes = {
            "replayed": old_uploads[site].blocks,
            "another site's": harness.responses[step][harness.ids[0]].blocks,
        }
        return response.replace(blocks=substitutes.get(case) or add_ciphertexts(response.blocks, response.blocks))

    with pytest.raises(RequestRefusedError, match="MAC does not match"):
        harness.sites[0].decrypt_sum(*harness.run_aggregation(alter=alter_response))


def test_certificate_is_bound_to_round_state_and_survivors(two_sums):
    harness, (earlier, _), (certificate, encrypted) = two_sums
    share_request, signatures = certificate.invite, certificate.signatures
    changes = [
        {"state": bytes(32)},
        {"round": 9},
        {"query": b""},
        {"epoch": 2},
        {"cohort": harness.ids[:3]},
        {"min_threshold": 4},
    ]
    for forged in [
        *(certificate.replace(invite=share_request.replace(**change)) for change in changes),
        certificate.replace(survivors=harness.ids[:3]),
        certificate.replace(survivors=(*harness.ids, harness.ids[-1])),
        certificate.replace(signatures=earlier.signatures),
        certificate.replace(signatures=dict(list(signatures.items())[1:])),
        certificate.replace(signatures=dict.fromkeys(signatures, signatures[harness.ids[0]])),
    ]:
        with pytest.raises(RequestRefusedError) as refusal:
            harness.sites[0].decrypt_sum(forged, encrypted)
        assert refusal.value.reason is not RefusalReason.BAD_SUM  # rejected before the key is used


@pytest.mark.parametrize("field", ["cohort", "state", "query", "min_threshold"])
def test_sites_with_different_round_contexts_refuse_to_upload(field):
    harness = ProtocolHarness.with_epoch(6)
    share_request = harness.build_request(harness.ids[:5])
    changes = {"cohort": (*harness.ids[:4], harness.ids[5]), "state": bytes(32), "query": b"", "min_threshold": 5}
    shares = {site.id: site.handle_request(share_request) for site in harness.sites[1:4]}
    shares[harness.ids[0]] = harness.sites[0].handle_request(share_request.replace(**{field: changes[field]}))
    for site in harness.sites[:4]:
        assert isinstance(site.respond(build_input_request(shares, share_request, site.id)), Refusal)


@pytest.mark.parametrize("field", ["round_key", "sealing_key", "signature", "sealed"])
def test_swapped_peer_share_field_is_rejected(field):
    harness, share_request, shares = run_share_step(4)
    first, second = harness.ids[:2]
    shares[second] = shares[second].replace(**{field: getattr(shares[harness.ids[2]], field)})
    with pytest.raises(RequestRefusedError, match=r"signature does not match|fail authentication"):
        harness.sites[0].handle_request(build_input_request(shares, share_request, first))


def test_orchestrator_cannot_impersonate_a_peer():
    harness, share_request, shares = run_share_step(3)
    forged = build_shares_with_key(harness.sites[1], shares[harness.ids[2]].round_key)
    shares[harness.ids[1]] = forged.replace(signature=shares[harness.ids[1]].signature)
    with pytest.raises(RequestRefusedError, match="signature does not match"):
        harness.sites[0].handle_request(build_input_request(shares, share_request, harness.ids[0]))


@pytest.mark.parametrize(("indices", "message"), [((0, 1), "too few peers"), ((1, 2, 3), "must include this site")])
def test_mask_input_requires_threshold_peers_including_self(indices, message):
    harness, share_request, shares = run_share_step(4)
    subset = {harness.ids[index]: shares[harness.ids[index]] for index in indices}
    with pytest.raises(RequestRefusedError, match=message):
        harness.sites[0].handle_request(build_input_request(subset, share_request, harness.ids[0]))


@pytest.mark.parametrize(
    ("indices", "message"),
    [
        ((0, 1), "too few"),
        ((0, 1, 1), "without duplicates"),
        ((1, 2, 3), "not among the survivors"),
        ((0, 1, 3), "not among the peers"),
    ],
)
def test_invalid_survivor_list_is_rejected_without_retry(indices, message):
    harness, share_request, shares = run_share_step(4)
    site = harness.sites[0]
    del shares[harness.ids[3]]
    site.handle_request(build_input_request(shares, share_request, site.id))
    with pytest.raises(RequestRefusedError, match=message):
        sign_survivors(site, [harness.ids[index] for index in indices])
    with pytest.raises(RequestRefusedError, match="out of order"):
        sign_survivors(site, harness.ids[:3])


def test_site_signs_one_survivor_list_and_unmasks_once():
    harness = run_input_step(4)
    signatures = {site.id: sign_survivors(site, harness.ids) for site in harness.sites}
    with pytest.raises(RequestRefusedError, match="out of order"):
        sign_survivors(harness.sites[0], harness.ids[:3])
    request = UnmaskRequest(round=1, signatures=signatures)
    harness.sites[1].handle_request(request)
    for repeated in (request, ConsistencyCheckRequest(round=1, survivors=harness.ids[:3])):
        with pytest.raises(RequestRefusedError, match="out of order"):
            harness.sites[1].handle_request(repeated)


def test_reused_round_number_is_rejected_after_restart():
    harness, share_request, _ = run_share_step(3)
    harness.sites[0].restart()
    assert harness.run_handshake()
    with pytest.raises(RequestRefusedError, match="must exceed last_round"):
        harness.sites[0].handle_request(share_request.replace(epoch=2))


def test_signature_from_non_survivor_is_rejected():
    harness = run_input_step(4)
    survivors, outsider = harness.ids[:3], harness.sites[3]
    signatures = {site.id: sign_survivors(site, survivors) for site in harness.sites[:2]}
    survivors_hash = hash_survivors(outsider.client.context, survivors)
    signatures[outsider.id] = outsider.identity.keys.sign(DomainTag.SURVIVORS, survivors_hash)
    with pytest.raises(RequestRefusedError, match="is not a survivor"):
        harness.sites[0].handle_request(UnmaskRequest(round=1, signatures=signatures))


@pytest.mark.parametrize(("cohort_size", "threshold"), [(4, 3), (7, 5)])
def test_two_survivor_lists_pass_only_above_collusion_bound(cohort_size, threshold):
    """One list includes the victim, to get its seed; one omits it, to get its key. Colluders sign both."""
    for colluder_count in range(2 * threshold - cohort_size + 1):
        both_passed = False
        for split_index in range(cohort_size - colluder_count + 1):
            harness = run_input_step(cohort_size)
            lists, honest = [harness.ids, harness.ids[1:]], harness.sites[: cohort_size - colluder_count]
            signatures = [
                {
                    site.id: site.identity.keys.sign(
                        DomainTag.SURVIVORS, hash_survivors(site.client.context, survivors)
                    )
                    for site in harness.sites[cohort_size - colluder_count :]
                }
                for survivors in lists
            ]
            for index, site in enumerate(honest):
                with suppress(RequestRefusedError):
                    signatures[index >= split_index][site.id] = sign_survivors(site, lists[index >= split_index])
            passed = set()
            for index, site in enumerate(honest):
                with suppress(RequestRefusedError):
                    site.handle_request(UnmaskRequest(round=1, signatures=signatures[index >= split_index]))
                    passed.add(index >= split_index)
            both_passed |= len(passed) == 2
        assert both_passed == (colluder_count >= 2 * threshold - cohort_size)


def test_early_unmask_requires_full_cohort_and_happens_once():
    harness = run_input_step(4)
    with pytest.raises(RequestRefusedError, match="whole cohort survives"):
        harness.sites[0].handle_request(ConsistencyCheckRequest(round=1, survivors=harness.ids[:3], unmask=True))
    early_request = ConsistencyCheckRequest(round=1, survivors=harness.ids, unmask=True)
    responses = {site.id: site.handle_request(early_request) for site in harness.sites[1:]}
    holder_shares = {index: [responses[harness.ids[index]].shares[:16]] for index in (1, 2, 3)}
    assert shamir.combine_shares(holder_shares) == [harness.sites[0].client._seed]
    with pytest.raises(RequestRefusedError, match="out of order"):
        harness.sites[1].handle_request(
            UnmaskRequest(round=1, signatures={site: response.signature for site, response in responses.items()})
        )


@pytest.mark.parametrize(("cohort_size", "threshold"), [(4, 3), (7, 5)])
def test_early_unmask_reveals_seed_and_key_only_above_collusion_bound(cohort_size, threshold):
    """Some sites receive the full cohort as survivors; the rest receive a list without the victim."""
    for colluder_count in range(2 * threshold - cohort_size + 1):
        both_revealed = False
        for early_count in range(1, cohort_size - colluder_count + 1):  # the victim is the first of these sites
            harness = run_input_step(cohort_size)
            honest, survivors = harness.sites[: cohort_size - colluder_count], harness.ids[1:]
            survivors_hash = hash_survivors(honest[0].client.context, survivors)
            signatures = {site.id: sign_survivors(site, survivors) for site in honest[early_count:]} | {
                site.id: site.identity.keys.sign(DomainTag.SURVIVORS, survivors_hash)
                for site in harness.sites[len(honest) :]
            }
            early_request = ConsistencyCheckRequest(round=1, survivors=harness.ids, unmask=True)
            seed_shares = sum(bool(site.handle_request(early_request).shares) for site in honest[:early_count])
            responses = [site.respond(UnmaskRequest(round=1, signatures=signatures)) for site in honest[early_count:]]
            key_shares = sum(not isinstance(response, Refusal) for response in responses)
            both_revealed |= min(seed_shares, key_shares) + colluder_count >= threshold
        assert both_revealed == (colluder_count >= 2 * threshold - cohort_size)
