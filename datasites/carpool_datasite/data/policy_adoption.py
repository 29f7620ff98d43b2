"""Adopt a policy, which may erase stored readings."""

from carpool_core.errors import CarpoolError
from carpool_datasite.approval import policy_impact
from carpool_datasite.data.importing import ConfirmCallback, erase_expired
from carpool_datasite.home import SiteHome


def adopt_policy(
    site: SiteHome, name_or_file: str, controller: str | None, *, replace: bool, confirm: ConfirmCallback
) -> list[str]:
    """Activate an agreement or a policy file, and return a line on any readings that expired under it.

    Call `confirm` first if readings would expire. Raise CarpoolError if there is a policy and `replace` is false.
    """
    if site.policy_path.exists() and not replace:
        raise CarpoolError(f"{site.card.name} has a policy already", f"Edit {site.policy_path}, or add --replace")
    content = policy_impact.load_policy_source(site, name_or_file, controller)
    if count := policy_impact.compute_policy_impact(site, site.parse_policy(content, name_or_file)).erased_count:
        confirm(f"This policy's keep_days erases {count:,} stored readings permanently")
    site.set_policy(content, name_or_file)
    return erase_expired(site)


def describe_impact(impact: policy_impact.PolicyImpact) -> list[str]:
    """Return a line for each warning and each stopped study of `impact`, and one for its erasure."""
    stopped = [f"It stops {study} here: {'; '.join(reasons)}" for study, reasons in impact.stopped_studies.items()]
    erased = [f"It erases {impact.erased_count:,} stored readings"] if impact.erased_count else []
    return [*impact.warnings, *stopped, *erased]
