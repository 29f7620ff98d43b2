"""Logs automatic work on models without revealing its results.

Every packet carries the length of the audit log. So whether and when an entry is logged depends only on the date,
the number of closed studies and the owner's commands. A change of model is queued, and listed in the next entry.
"""

from datetime import UTC, datetime

from carpool_core.identity.audit_events import ModelsReviewed
from carpool_datasite.home import SiteHome
from carpool_datasite.models.registry import ModelRegistry, load_registry, save_registry


def count_closed_studies(site: SiteHome) -> int:
    """Return the number of studies with a receipt. No receipt depends on the local worker."""
    return sum(store.receipt_path.exists() for store in site.list_all_study_stores())


def log_daily_review(site: SiteHome) -> None:
    """Log the entry that covers the automatic reads of this UTC day, unless it is logged."""
    with site.lock_decisions():
        registry = load_registry(site)
        is_due = registry.reviewed_on != datetime.now(UTC).date() and count_closed_studies(site)
        save_registry(site, append_review(site, registry) if is_due else registry)


def log_owner_review(site: SiteHome, *, always: bool) -> None:
    """Log one entry for an owner's command: `always`, or only if a study has closed since the last such entry."""
    with site.lock_decisions():
        registry, study_count = load_registry(site), count_closed_studies(site)
        if study_count and (always or study_count != registry.reviewed_study_count):
            registry = append_review(site, registry).replace(reviewed_study_count=study_count)
        save_registry(site, registry)


def append_review(site: SiteHome, registry: ModelRegistry) -> ModelRegistry:
    """Log the queued changes, and return the registry to save. The caller must hold the decision lock."""
    site.log.append(ModelsReviewed(changes=registry.unlogged_changes))
    return registry.replace(unlogged_changes=(), reviewed_on=datetime.now(UTC).date())
