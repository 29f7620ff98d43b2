"""Determine where a study's initial weights come from. Crafted weights can make shipped code reveal readings."""

import asyncio
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.metadata import version as get_package_version
from typing import TYPE_CHECKING, Literal

from carpool_core.common.serialization import FrozenModel
from carpool_core.errors import CarpoolError
from carpool_core.study.bundle import Study, compute_sha256
from carpool_core.study.task_builder import build_task
from carpool_core.study.templates import match_template
from carpool_core.worker import sandbox
from carpool_datasite.home import SiteHome
from carpool_policy.context import WeightsOrigin
from carpool_policy.custom_code import MIN_WINDOWS_PER_ROUND, get_min_windows_per_round
from carpool_policy.schema import Policy

if TYPE_CHECKING:
    from carpool_core.worker.host.fork_server_client import ForkServerClient

_BUILD_LOCK = threading.Lock()  # concurrent console requests share one build


class _SeedCheck(FrozenModel):
    """Whether a study's `start_digest` is that of the weights built from its seed."""

    version: Literal[1] = 1
    matches: bool
    torch_version: str  # a mismatch is checked again after an upgrade


def get_weights_origin(site: SiteHome, study: Study, policy: Policy) -> WeightsOrigin:
    """Return the origin of the initial weights. It runs no code, so unverified weights are "other"."""
    seeded_study = _find_seeded_study(site, study, policy)
    if seeded_study is None or not _load_seed_check(site, seeded_study):
        return "other"
    return "study" if study.spec.start_from else "seed"


async def verify_weights(requests: Iterable[tuple[SiteHome, Study]], fork_server: ForkServerClient) -> None:
    """Build the seeded weights that `get_weights_origin` needs, once per study, and cache the result at each site.

    The worker gets no readings, and only shipped or preapproved code. Raise CarpoolError if a build fails.
    """
    from carpool_core.worker.errors import WorkerError
    from carpool_core.worker.host.fork_server_client import WorkerLimits
    from carpool_core.worker.host.trainer import build_initial_weights

    checks: dict[str, _SeedCheck] = {}
    for site, study in _list_unverified(requests):
        if study.digest not in checks:
            worker = site.read_policy().original.worker
            limits, task = WorkerLimits(worker.cpu_seconds, worker.memory_mb), build_task(study.spec, None)
            try:
                weights = await build_initial_weights(fork_server, study.code, task, limits)
            except WorkerError as error:
                cause = f"The starting weights of {study.spec.name} could not be built to verify them ({error.cause})"
                raise CarpoolError(cause, "Check the policy's [worker] limits and try again, or deny it") from None
            matches = compute_sha256(weights) == study.start_digest
            checks[study.digest] = _SeedCheck(matches=matches, torch_version=get_package_version("torch"))
        checks[study.digest].save(site.get_seed_check_path(study.digest))


def verify_weights_blocking(site: SiteHome, studies: Sequence[Study]) -> None:
    """Run `verify_weights` with a new fork server, if a result is not cached. It also works inside an event loop."""
    requests = [(site, study) for study in studies]
    with _BUILD_LOCK:
        if _list_unverified(requests):
            with ThreadPoolExecutor(1) as executor:
                executor.submit(asyncio.run, _verify_with_new_fork_server(requests)).result()


async def _verify_with_new_fork_server(requests: Iterable[tuple[SiteHome, Study]]) -> None:
    from carpool_core.worker.host.fork_server_client import ForkServerClient
    from carpool_core.worker.host.trainer import EXECUTOR_MODULE

    fork_server = await ForkServerClient.start(EXECUTOR_MODULE)
    try:
        await verify_weights(requests, fork_server)
    finally:
        await fork_server.close()


def _list_unverified(requests: Iterable[tuple[SiteHome, Study]]) -> list[tuple[SiteHome, Study]]:
    """Return the seeded studies behind `requests` that have no cached result."""
    return [
        (site, seeded_study)
        for site, study in requests
        if (seeded_study := _find_seeded_study(site, study, site.read_policy().original))
        and _load_seed_check(site, seeded_study) is None
    ]


def _load_seed_check(site: SiteHome, study: Study) -> bool | None:
    with suppress(CarpoolError):  # a missing or damaged cache entry is built again
        check = _SeedCheck.load(site.get_seed_check_path(study.digest))
        if check.matches or check.torch_version == get_package_version("torch"):
            return check.matches
    return None


def _find_seeded_study(site: SiteHome, study: Study, policy: Policy) -> Study | None:
    """Follow `start_from` to the study without one. Return None if any study on the way cannot be trusted."""
    while study.spec.has_model and may_run_unreviewed(study, policy):
        if study.spec.start_from is None:
            return study
        base = _load_base_study(site, study.spec.start_from, study.start_digest)
        if base is None or get_min_windows_per_round(base.spec) < MIN_WINDOWS_PER_ROUND:
            break
        study = base
    return None


def may_run_unreviewed(study: Study, policy: Policy) -> bool:
    """Return whether the code may run before approval: it is shipped, or preapproved and sandboxed."""
    return bool(match_template(study.code_file)) or (study.code_digest in policy.code.approved and sandbox.available())


def _load_base_study(site: SiteHome, digest: str, state: str) -> Study | None:
    """Return the study `digest` if it is still granted, and ended at this site with the state `state`."""
    store = site.get_study_store(digest)
    with suppress(CarpoolError):
        granted, receipt = store.load_grant(), store.load_receipt()
        if granted and receipt and state in (receipt.state, store.load_progress().finalized_state):
            return granted[1]
    return None
