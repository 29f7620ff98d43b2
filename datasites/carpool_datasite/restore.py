"""What a restored site does before it may serve again."""

from contextlib import closing

from carpool_core.common.text import format_count
from carpool_datasite.approval.decisions import revoke_study
from carpool_datasite.home import SiteHome
from carpool_datasite.privacy.ledger import charge_restore


def recover_site(site: SiteHome) -> list[str]:
    """Withdraw the grants of unfinished studies and charge the privacy ledger. Return the owner's instructions.

    The copy cannot know what was revoked or released after it was made, so it assumes both.
    """
    instructions = [
        "Repeat every erasure and revocation made since then, and any removal of a device, driver, "
        "API token or card, or change of policy. Do that before `carpool site serve`."
    ]
    with closing(site.store):
        for store in site.list_study_stores():
            if store.get_status() == "approved":
                revoke_study(site, store.digest, "the site was restored from a backup, and must approve again")
                command = f"carpool site approve {store.digest[:12]}"
                instructions.append(f"{store} is unfinished, and needs approving again: `{command}`.")
        if day_count := charge_restore(site):
            days = format_count(day_count, "stored day")
            instructions.append(f"The privacy ledger charged one release to {days}: see `carpool site privacy`.")
    return instructions
