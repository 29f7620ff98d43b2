"""What the grants and the policy allow a site to share, and the stored list of its shares."""

import secrets
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from carpool_core.common.serialization import Digest, FrozenModel
from carpool_core.errors import AuditLogWriteError, CarpoolError
from carpool_core.identity.audit_events.sharing import ForecastsShared, ForecastsWithdrawn
from carpool_core.identity.party_certificate import PartyCertificate
from carpool_core.study.bundle import compute_sha256
from carpool_core.transport.messages import RequestRefusedError
from carpool_datasite.authorization import Authorization, build_grant_authorization
from carpool_datasite.data.snapshot import DataAccess, SnapshotKey
from carpool_datasite.home import LoadedPolicy, SiteHome
from carpool_datasite.models.registry import load_registry
from carpool_datasite.sharing.messages import COPY_LIFETIME_SECONDS, MAX_DATASETS, RandomId
from carpool_policy.context import DataScope
from carpool_policy.sharing import is_recipient, select_shared_sensors


@dataclass(frozen=True)
class DatasetPermission:
    """A passed check of the active model's grant and of the policy, for the shared sensors in `scope`."""

    authorization: Authorization
    scope: DataScope
    snapshot_key: SnapshotKey


@dataclass(frozen=True)
class SharingPermission:
    """The sites that may be sent forecasts, by id, and the datasets that may be shared."""

    recipients: dict[str, PartyCertificate]
    datasets: tuple[DatasetPermission, ...] = ()
    problems: tuple[str, ...] = ()  # why something that [sharing] names is not shared

    @property
    def digest(self) -> str:
        """Changes when a sent forecast may no longer be allowed: with the model, an erasure or the policy's limits."""
        limits = [
            (
                item.authorization.study.digest,
                item.snapshot_key,
                item.authorization.policy.pseudonymized.sharing.sensors,
            )
            for item in self.datasets
        ]
        return compute_sha256(repr(limits).encode())

    def log_share(self, share: Share) -> None:
        """Log `share` with each dataset's authorization. The decision lock must be held since the check."""
        for item in self.datasets:
            event = ForecastsShared(partner=share.card.id, share=share.id, sensors=len(item.scope.sensors))
            item.authorization.log_events(event)


def check_sharing(site: SiteHome) -> SharingPermission:
    """Evaluate [sharing] and the grants of the active models. The caller must hold the decision lock."""
    try:
        if not (names := site.read_policy().pseudonymized.sharing.partners):
            return SharingPermission({})
        policy, registry = site.get_active_policy(), load_registry(site)
    except AuditLogWriteError:
        raise
    except CarpoolError:
        return SharingPermission({})
    sharing, cards = policy.pseudonymized.sharing, site.trusted.load_cards()
    recipients = {party: card for party, card in cards.items() if is_recipient(sharing, card)}
    known_names = {card.name.casefold() for card in recipients.values()}
    problems = [f"{name} is not a trusted site" for name in names if name.casefold() not in known_names]
    datasets = []
    for dataset in sorted(registry.histories):
        if digest := registry.get_active(dataset):
            try:
                datasets.append(_check_dataset(site, policy, digest))
            except AuditLogWriteError:
                raise
            except (RequestRefusedError, CarpoolError) as error:
                problems.append(f"{dataset} cannot be forecast: {error}")
    if not (datasets := [item for item in datasets if item.scope.sensors]):
        problems.append("No active model may forecast a sensor that [sharing] selects")
    problems += [
        f"{item.scope.dataset} is over the limit of {MAX_DATASETS} datasets" for item in datasets[MAX_DATASETS:]
    ]
    return SharingPermission(recipients if datasets else {}, tuple(datasets[:MAX_DATASETS]), tuple(problems))


def _check_dataset(site: SiteHome, policy: LoadedPolicy, digest: str) -> DatasetPermission:
    store = site.get_study_store(digest)
    if (granted := store.load_grant()) is None:
        raise CarpoolError(f"{store} is {store.get_status()}", "See `carpool site models`")
    authorization = build_grant_authorization(site, store, granted, policy, "forecast")
    access = DataAccess.authorize(authorization)
    scope = access.scope.replace(sensors=select_shared_sensors(policy.pseudonymized.sharing, access.scope))
    checked = authorization.check_with(scope=scope, worker=access.snapshot_key.worker_limits)
    return DatasetPermission(checked, scope, access.snapshot_key)


class Share(FrozenModel):
    """One period of sharing with the site on `card`, which is stored so that a withdrawal survives an untrust."""

    id: RandomId
    card: PartyCertificate
    permission: Digest  # `SharingPermission.digest` at the start
    withdrawn_at: int | None = None


class ShareList(FrozenModel):
    """The open shares, and the withdrawn ones whose copy may not have expired (shares.json)."""

    version: Literal[1] = 1
    shares: tuple[Share, ...] = ()


def load_shares(site: SiteHome) -> tuple[Share, ...]:
    """Return the stored shares. Raise CarpoolError if the file is damaged."""
    return (ShareList.load_optional(_get_path(site)) or ShareList()).shares


def update_shares(site: SiteHome, permission: SharingPermission) -> tuple[Share, ...]:
    """Withdraw the shares that `permission` does not cover, open the missing ones, and store and return them all.

    The caller must hold the decision lock.
    """
    stored, now, digest, shares = load_shares(site), int(time.time()), permission.digest, []
    cards, events = site.trusted.load_cards(), []
    for share in stored:
        card = cards.get(share.card.id, share.card)  # it may have rotated its keys
        if share.withdrawn_at is None and (card.id not in permission.recipients or share.permission != digest):
            events.append(ForecastsWithdrawn(partner=card.id, share=share.id))
            shares.append(share.replace(card=card, withdrawn_at=now))
        elif share.withdrawn_at is None or now < share.withdrawn_at + COPY_LIFETIME_SECONDS:
            shares.append(share.replace(card=card))
    served = {share.card.id for share in shares if share.withdrawn_at is None}
    for party in sorted(permission.recipients.keys() - served):
        shares.append(Share(id=secrets.token_hex(16), card=permission.recipients[party], permission=digest))
    if tuple(shares) != stored:
        ShareList(shares=tuple(shares)).save(_get_path(site))
    for event in events:  # after the file, so that a crash cannot reopen a share that is logged as withdrawn
        site.log.append(event)
    return tuple(shares)


def _get_path(site: SiteHome) -> Path:
    return site.root / "shares.json"
