"""Records which members contributed to the training rounds, and which stopped."""

from collections.abc import Collection, Mapping

from carpool_orchestrator.models import SiteParticipation


def record_round(
    participation: Mapping[str, SiteParticipation],
    round_number: int,
    roster: Collection[str],
    survivors: Collection[str],
    absence_reasons: Mapping[str, str],
) -> dict[str, SiteParticipation]:
    """Return `participation` after round `round_number`, whose sum included `survivors`.

    `absence_reasons` has the sites that could not take part; a site that was only not drawn is not absent.
    """
    updated = {}
    for site in sorted({*participation, *roster}):
        record = participation.get(site) or SiteParticipation()
        if site in survivors:
            record = SiteParticipation(round_count=record.round_count + 1)
        elif site in absence_reasons:
            since = record.absent_since or round_number
            record = record.replace(absent_since=since, absence_reason=str(absence_reasons[site]))
        elif record.absent_since:
            record = SiteParticipation(round_count=record.round_count)
        updated[site] = record
    return updated
