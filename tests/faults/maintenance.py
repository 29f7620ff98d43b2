"""What an owner does to a killed party's home before restarting it: a restore, a rotation or a clock jump."""

import shutil

from carpool_cli.commands.maintenance import recover_role
from carpool_core.identity.audit_events import LogExported
from carpool_core.identity.backup.restore import restore_backup
from carpool_core.identity.home import PartyHome
from carpool_core.identity.key_rotation import rotate_keys
from carpool_datasite.approval.decisions import approve_study
from carpool_datasite.data.operations import enforce_retention
from carpool_datasite.home import SiteHome
from tests.support.federation import edit_policy
from tests.support.shifted_clock import shift_clock

BACKUP_PASSPHRASE = "campaign"
KEEP_DAYS = 5000


def prepare_home(home, action):
    """Give a site readings that a clock jump would make expire."""
    if action == "jump clock" and home.card.role == "site":
        edit_policy(home, "[data]", f"[data]\nkeep_days = {KEEP_DAYS}")


def maintain_home(home, action, backup_path, digest):
    """Apply `action` to the stopped `home`, which takes part in the study `digest`."""
    is_site = home.card.role == "site"
    match action:
        case "restore":
            shutil.rmtree(home.root)
            restore_backup(backup_path, BACKUP_PASSPHRASE, home.root, recover_role)
            if is_site:
                approve_study(SiteHome(home.root), digest)
        case "rotate keys":
            rotate_keys(home)
        case "jump clock":
            with shift_clock(days=2 * KEEP_DAYS):
                PartyHome(home.root).log.append(LogExported())
                assert not (is_site and enforce_retention(SiteHome(home.root))), "the clock jump erased readings"
