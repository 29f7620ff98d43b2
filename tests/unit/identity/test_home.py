import os
import select
import shutil
import stat

import pytest

from carpool_core.common.atomic_io import read_file, write_atomic
from carpool_core.errors import CarpoolError
from carpool_core.identity import trust_store
from carpool_core.identity.home import HomeLockedError, PartyHome
from carpool_core.identity.keys import PrivateKeys
from carpool_core.identity.party_certificate import PartyCertificate


def issue_card(name):
    return PartyCertificate.issue(name, "site", PrivateKeys.generate())


def create_home(root):
    keys = PrivateKeys.generate()
    return PartyHome.create(root, PartyCertificate.issue("ann", "site", keys), keys)


def raise_disk_full(*_):
    raise OSError(28, "No space left on device")


@pytest.mark.parametrize("exists", [False, True])
def test_home_permissions_ignore_umask(tmp_path, exists):
    umask = os.umask(0)
    try:
        root = create_home(tmp_path if exists else tmp_path / "a" / "b").root
    finally:
        os.umask(umask)
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in root.iterdir()}
    assert modes == {"keys.json": 0o600, "audit.jsonl": 0o600, "card.json": 0o600}
    assert stat.S_IMODE(root.stat().st_mode) == 0o700


@pytest.mark.parametrize("exists", [False, True])
def test_home_creation_is_atomic(tmp_path, monkeypatch, exists):
    monkeypatch.setattr(PartyCertificate, "save", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        create_home(tmp_path if exists else tmp_path / "home")
    assert not list(tmp_path.iterdir())


def test_create_rejects_path_in_use(home):
    keys = (home.root / "keys.json").read_bytes()
    for root in (home.root, home.root / "keys.json"):
        with pytest.raises(CarpoolError, match="already in use"):
            create_home(root)
    assert (home.root / "keys.json").read_bytes() == keys


def test_wrong_directory_or_role_is_reported(home):
    with pytest.raises(CarpoolError, match="not a carpool home"):
        PartyHome(home.root.parent)
    with pytest.raises(CarpoolError, match="home of the site ann"):
        PartyHome(home.root, "orchestrator")


def test_trust_is_atomic_and_rejects_conflicting_cards(home):
    keys = PrivateKeys.generate()
    bob = PartyCertificate.issue("bob", "site", keys)
    assert home.trusted.add_cards([bob, bob, home.card]) == [bob]
    assert home.trusted.add_cards([bob]) == []
    head = home.log.get_head()
    for conflicting in (
        [issue_card("BOB")],
        [issue_card("Ann")],
        [PartyCertificate.issue("robert", "site", keys)],
        [PartyCertificate.issue("bob", "orchestrator", keys)],
        [issue_card("dan"), issue_card("dan")],
    ):
        with pytest.raises(CarpoolError, match="already known"):
            home.trusted.add_cards([issue_card("cy"), *conflicting])
    assert (home.trusted.load_cards(), home.log.get_head()) == ({bob.id: bob}, head)


def test_untrust_affects_running_process_and_ignores_backup_file(home):
    bob, running = issue_card("bob"), PartyHome(home.root)
    home.trusted.add_cards([bob])
    assert running.trusted.get_name(bob.id) == "bob"
    shutil.copy(path := home.root / "cards" / f"{bob.id}.json", f"{path}~")
    assert home.trusted.remove_card("Bob") == bob
    assert running.trusted.load_cards() == {}
    with pytest.raises(CarpoolError, match="No card named"):
        home.trusted.remove_card("bob")


def test_card_untrusted_during_load_is_omitted(home, monkeypatch):
    home.trusted.add_cards([issue_card("bob")])
    monkeypatch.setattr(trust_store, "read_file", lambda path: os.unlink(path) or read_file(path))  # noqa: PTH108
    assert home.trusted.load_cards() == {}


def test_corrupt_trusted_card_raises_error(home):
    home.trusted.add_cards([bob := issue_card("bob")])
    write_atomic(home.root / "cards" / f"{bob.id}.json", b"{}")
    with pytest.raises(CarpoolError, match="damaged"):
        home.trusted.load_cards()


def test_homes_share_a_verified_card_only_if_the_content_is_equal(tmp_path):
    first, second, bob = create_home(tmp_path / "first"), create_home(tmp_path / "second"), issue_card("bob")
    for party in (first, second):
        party.trusted.add_cards([bob])
    assert first.trusted.load_cards()[bob.id] is second.trusted.load_cards()[bob.id]
    path = second.root / "cards" / f"{bob.id}.json"
    path.write_bytes(path.read_bytes().replace(b'"bob"', b'"eve"'))
    with pytest.raises(CarpoolError, match="damaged"):
        PartyHome(second.root).trusted.load_cards()


def test_cached_card_is_read_again_after_an_edit_in_place(home):
    home.trusted.add_cards([bob := issue_card("bob")])
    os.utime(path := home.root / "cards" / f"{bob.id}.json", (0, 0))
    os.link(path, home.root / "link")
    assert home.trusted.load_cards() == {bob.id: bob}
    path.write_bytes(path.read_bytes().replace(b'"bob"', b'"eve"'))
    with pytest.raises(CarpoolError, match="damaged"):
        PartyHome(home.root).trusted.load_cards()


def test_linked_cards_change_independently_of_their_source(tmp_path):
    source, target = create_home(tmp_path / "source"), create_home(tmp_path / "target")
    keys = PrivateKeys.generate()
    bob, cy, dan = PartyCertificate.issue("bob", "site", keys), issue_card("cy"), issue_card("dan")
    source.trusted.add_cards([bob, cy])
    target.trusted.add_cards([bob, cy, dan], source=source.trusted)
    assert [(target.root / "cards" / f"{card.id}.json").stat().st_nlink for card in (bob, cy, dan)] == [2, 2, 1]
    assert source.trusted.follow_successor(bob.issue_successor(keys, PrivateKeys.generate()))
    source.trusted.remove_card("cy")
    assert PartyHome(target.root).trusted.load_cards() == {card.id: card for card in (bob, cy, dan)}


def test_trust_fails_if_log_is_unwritable(home):
    home.log.path.unlink()
    with pytest.raises(CarpoolError, match="audit log"):
        home.trusted.add_cards([issue_card("bob")])
    assert home.trusted.load_cards() == {}


def test_process_lock_is_exclusive(home):
    with home.lock_process(), pytest.raises(HomeLockedError), PartyHome(home.root).lock_process():
        pass
    with PartyHome(home.root).lock_process():
        pass


def test_decision_notifies_wakeup_pipe_without_blocking(home):
    assert not home.wakeup_pipe.has_listener()
    with home.wakeup_pipe.listen() as descriptor:
        assert not select.select([descriptor], [], [], 0)[0]
        home.trusted.add_cards([issue_card("bob")])
        assert select.select([descriptor], [], [], 0)[0]
        os.write(descriptor, bytes(1 << 20))
        assert home.wakeup_pipe.has_listener()
        home.wakeup_pipe.notify()
    assert not (home.root / "doorbell").exists()
