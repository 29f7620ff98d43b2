"""Creation of a party's home, whose card includes Syft's public keys."""

from pathlib import Path

from carpool_core.common.serialization import check_name
from carpool_core.identity.home import PartyHome
from carpool_core.identity.keys import PrivateKeys
from carpool_core.identity.party_certificate import PartyCertificate, Role
from carpool_core.syft_adapter.keys import derive_public_bundle, generate_syft_keys


def create_home(root: Path, role: Role, name: str) -> PartyHome:
    """Create a home in `root` with new keys and a card. An auditor gets no Syft keys."""
    check_name(name, "a party")
    keys = PrivateKeys.generate(b"" if role == "auditor" else generate_syft_keys())
    bundle = keys.syft and derive_public_bundle(keys.syft, keys.party_id)
    return PartyHome.create(root, PartyCertificate.issue(name, role, keys, bundle), keys)
