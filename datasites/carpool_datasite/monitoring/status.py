"""The status of a home of any role. It takes no lock of the home, and bounds each wait."""

import asyncio
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Literal

from carpool_core.common.serialization import FrozenModel
from carpool_core.common.text import format_list, format_timestamp
from carpool_core.errors import CarpoolError
from carpool_core.identity.home import PartyHome
from carpool_core.transport.connection import connect_home
from carpool_core.transport.relay_address import FilesystemAddress
from carpool_core.transport.relay_config import load_relay_address
from carpool_datasite.home import SiteHome
from carpool_datasite.monitoring import site_status
from carpool_datasite.monitoring.heartbeat import HEARTBEAT_FILE, HEARTBEAT_TIMEOUT, Heartbeat
from carpool_datasite.monitoring.site_status import DatasetStatus, ModelStatus

TIMEOUT_SECONDS = 2
_EXPIRY_WARNING_PERIOD = timedelta(days=30)


class RelayStatus(FrozenModel):
    """The serving process's link ("connected" or "disconnected"), or else the result of a probe."""

    address: str
    state: Literal["connected", "disconnected", "reachable", "unreachable"]
    certificate_expiry: datetime | None = None
    error: str | None = None


class HomeStatus(FrozenModel):
    """The output of `carpool status --json`. `datasets` and `models` are None if the store could not be read."""

    name: str
    role: str
    serving: bool  # a process holds the home's mailbox: `site serve`, or an orchestrator's command
    responsive: bool | None  # None unless `site serve` runs
    pid: int | None
    started: datetime | None
    relay: RelayStatus | None  # None if the party has joined none
    certificates: dict[str, datetime]  # expiry by "relay", "intake" or "api"
    datasets: list[DatasetStatus] | None
    models: list[ModelStatus] | None
    studies: dict[str, int]  # a site's, by status
    warnings: list[str] = []


async def collect_status(home: PartyHome) -> HomeStatus:
    """Return the status of `home`. A part that is unreadable or takes over TIMEOUT_SECONDS becomes a warning."""
    heartbeat, warnings = None, list[str]()
    if is_serving := home.wakeup_pipe.has_listener():
        with suppress(CarpoolError):  # an orchestrator writes none, and a site deletes it on exit
            heartbeat = Heartbeat.load(home.root / HEARTBEAT_FILE)
    relay = await _get_relay_status(home, heartbeat)
    certificates = {"relay": relay.certificate_expiry} if relay and relay.certificate_expiry else {}
    datasets: list[DatasetStatus] | None = []
    models: list[ModelStatus] | None = []
    studies = {}
    if home.card.role == "site":
        site = SiteHome(home.root)
        studies = site_status.count_studies(site)
        try:
            site.read_policy()
        except CarpoolError as error:
            warnings.append(str(error))
        try:
            datasets, models = await _read_store(site)
        except CarpoolError as error:
            datasets = models = None
            warnings.append(str(error))
    status = HomeStatus(
        name=home.card.name,
        role=home.card.role,
        serving=is_serving,
        responsive=datetime.now(UTC) - heartbeat.time < HEARTBEAT_TIMEOUT if heartbeat else None,
        pid=heartbeat.pid if heartbeat else None,
        started=heartbeat.started if heartbeat else None,
        relay=relay,
        certificates=certificates | (heartbeat.certificate_expiries if heartbeat else {}),
        datasets=datasets,
        models=models,
        studies=studies,
    )
    return status.replace(warnings=warnings + _list_warnings(status))


async def _read_store(site: SiteHome) -> tuple[list[DatasetStatus], list[ModelStatus]]:
    def read_and_close() -> tuple[list[DatasetStatus], list[ModelStatus]]:
        with site.store:
            return site_status.list_dataset_statuses(site), site_status.list_model_statuses(site)

    try:
        return await asyncio.wait_for(asyncio.wrap_future(_start_daemon_thread(read_and_close)), TIMEOUT_SECONDS)
    except TimeoutError:
        raise CarpoolError("The reading store is busy, as during an import or an erasure", "Ask again later") from None


def _start_daemon_thread[T](function: Callable[[], T]) -> Future[T]:
    """Unlike an executor's, this thread does not delay the process's exit while SQLite waits for a lock."""
    future = Future[T]()
    future.set_running_or_notify_cancel()

    def call_function() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=call_function, daemon=True).start()
    return future


async def _get_relay_status(home: PartyHome, heartbeat: Heartbeat | None) -> RelayStatus | None:
    if not (home.root / "relay.json").exists():
        return None
    address = load_relay_address(home)
    unreachable = RelayStatus(address=str(address), state="unreachable")
    if isinstance(address, FilesystemAddress) and not os.access(address.path, os.R_OK | os.X_OK):
        return unreachable.replace(error="The relay directory is missing or unreadable. Check that it is mounted.")
    if heartbeat:
        state = "connected" if heartbeat.is_relay_connected else "disconnected"
        return unreachable.replace(state=state, certificate_expiry=heartbeat.certificate_expiries.get("relay"))
    if isinstance(address, FilesystemAddress):
        return unreachable.replace(state="reachable")
    try:
        relay = await asyncio.wait_for(connect_home(home, False), TIMEOUT_SECONDS)  # it receives no packet
    except TimeoutError:
        return unreachable.replace(error=f"The relay did not answer within {TIMEOUT_SECONDS} seconds.")
    except CarpoolError as error:
        return unreachable.replace(error=str(error))
    status = unreachable.replace(state="reachable", certificate_expiry=relay.certificate_expires_at)
    with suppress(TimeoutError):
        await asyncio.wait_for(relay.close(), TIMEOUT_SECONDS)
    return status


def _list_warnings(status: HomeStatus) -> list[str]:
    now, warnings = datetime.now(UTC), []
    if status.responsive is False:
        warnings.append(f"Process {status.pid} has stopped reporting its state. Check the disk, or restart it.")
    if status.relay and status.relay.error:
        warnings.append(status.relay.error)
    if status.relay and status.relay.state == "disconnected":
        warnings.append("The link to the relay is down. The output of `carpool site serve` has the cause.")
    for name, expiry in status.certificates.items():
        if expiry - now < _EXPIRY_WARNING_PERIOD:
            verb = "expires" if expiry > now else "expired"
            warnings.append(f"The {name} certificate {verb} on {format_timestamp(expiry)}. Have it renewed.")
    for model in status.models or ():
        if model.drift:
            cause = f"The {format_list(model.drift)} of the model for {model.dataset} drifted"
            warnings.append(f"{cause}. See `carpool site models`, and have the study retrained.")
    return warnings
