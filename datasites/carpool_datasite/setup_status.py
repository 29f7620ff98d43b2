"""Which of the steps before a first study a site has completed."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

from carpool_core.errors import CarpoolError
from carpool_core.secure_aggregation.participants import MIN_COHORT_SIZE
from carpool_core.transport.relay_address import RelayAddress
from carpool_core.transport.relay_config import load_relay_address
from carpool_datasite.approval.policy_impact import find_refusals_of_everyone
from carpool_datasite.home import SiteHome


@dataclass(frozen=True)
class SetupStatus:
    """The state of each step. `policy_problems` is empty if the policy can allow a study."""

    orchestrator_count: int
    site_count: int  # of other sites
    required_site_count: int
    relay: RelayAddress | None
    has_data: bool
    has_policy: bool
    policy_problems: tuple[str, ...]

    @property
    def has_partners(self) -> bool:
        """Whether an orchestrator and enough sites for one sum are trusted."""
        return self.orchestrator_count > 0 and self.site_count >= self.required_site_count

    @property
    def is_complete(self) -> bool:
        """Whether every step is done."""
        return self.has_partners and self.relay is not None and self.has_data and not self.policy_problems


def get_setup_status(site: SiteHome) -> SetupStatus:
    """Read the status from the home, without contacting the relay."""
    role_counts, relay = Counter(card.role for card in site.trusted.load_cards().values()), None
    with suppress(CarpoolError):
        relay = load_relay_address(site)
    try:
        policy = site.read_policy().original
        problems, min_cohort_size = find_refusals_of_everyone(policy), policy.rounds.smallest_cohort
    except CarpoolError as error:
        problems, min_cohort_size = [error.cause], MIN_COHORT_SIZE
    return SetupStatus(
        orchestrator_count=role_counts["orchestrator"],
        site_count=role_counts["site"],
        required_site_count=min_cohort_size - 1,
        relay=relay,
        has_data=bool(site.store.get_schemas()),
        has_policy=site.policy_path.exists(),
        policy_problems=tuple(problems),
    )
