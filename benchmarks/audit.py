"""Time to verify 100,000 audit entries, compared with checking only their signatures.

The real log writer produces the logs of a long study with 1,000 sensors at each site. Each job runs in a new
process to isolate its peak memory. Times are CPU times and exclude imports. The signature baseline is timed
before and after, because a shared machine's speed drifts.
"""

import argparse
import multiprocessing
import secrets
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path
from resource import RUSAGE_SELF, getrusage
from sys import platform
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from carpool_auditor.checks.incremental import IncrementalVerifier
from carpool_auditor.cross_checks.verifier import verify_logs
from carpool_auditor.log.search import LogFilter, read_page
from carpool_auditor.output.descriptions import NameResolver
from carpool_core.common.atomic_io import disable_fsync
from carpool_core.common.serialization import to_canonical_json
from carpool_core.identity import audit_events as events
from carpool_core.identity.home import PartyHome
from carpool_core.identity.keys import DomainTag, PrivateKeys
from carpool_core.identity.log_format import SignedLogHead, parse_line
from carpool_core.identity.party_certificate import PartyCertificate, Role
from carpool_core.study.bundle import Study
from carpool_core.study.grants import Grant
from carpool_policy.context import AggregationParameters, DataScope, PolicyContext
from carpool_policy.schema import parse_policy

SITE_COUNT, SENSOR_COUNT = 4, 1000
POLICY = b"""
terms = { controller = "A road agency", legal_basis = "Public task", purposes = ["forecasting"] }
partners = { orchestrators = "pinned", sites = "pinned" }
data = { datasets = "all" }
rounds = { most_sums = 1000000 }
"""
SPEC = b"""
name = "long"
orchestrator = "hub"
purpose = "forecasting"
sites = "any"
expires = 2999-01-01
[data]
dataset = "flow"
measure = "flow"
unit = "vehicles"
interval_minutes = 15
horizon = 4
validation_from = 2024-03-01T00:00:00
test_from = 2024-04-01T00:00:00
"""
STUDY = Study(b"", SPEC, "0" * 64)


def _create_home(directory: Path, name: str, role: Role) -> PartyHome:
    keys = PrivateKeys.generate()
    return PartyHome.create(directory / name, PartyCertificate.issue(name, role, keys), keys)


class _SiteLogWriter:
    """Writes the entries that a site would log during a study."""

    def __init__(self, home: PartyHome, orchestrator: PartyHome, sites: list[PartyHome]) -> None:
        self.home, self._orchestrator = home, orchestrator
        home.trusted.add_cards([party.card for party in (orchestrator, *sites)])
        self._policy_digest = home.blobs.put(to_canonical_json(parse_policy(POLICY, "policy").model_dump(mode="json")))
        home.log.append(events.PolicyAdopted(policy=self._policy_digest))
        home.log.append(events.StudyRequested(name="long", orchestrator=orchestrator.card.id), STUDY.digest)
        now, code = datetime.now(UTC), home.blobs.put(STUDY.code_file)
        request_context = PolicyContext(
            time=now, use="request", site=home.card.name, orchestrator=orchestrator.card.id, code=code, confined=True
        )
        grant = Grant(
            study=STUDY.digest,
            site=home.card.id,
            time=now,
            orchestrator=orchestrator.card.id,
            approver="owner",
            code=code,
            spec=home.blobs.put(SPEC),
            start=STUDY.start_digest,
        ).with_signature(home.keys)
        self._append(events.StudyGranted(grant=grant.model_dump(mode="json")), request_context.to_log(home.blobs.put))
        sensors = tuple(home.keys.pseudonymize(str(number)) for number in range(SENSOR_COUNT))
        self._logged_context = request_context.replace(
            use="study",
            roster=tuple(party.card.id for party in sites if party is not home),
            scope=DataScope(dataset="flow", first_day=None, last_day=None, sensors=sensors),
            worker=(60.0, 4096),
        ).to_log(home.blobs.put)
        self.log_action(events.DataRead(sensors=SENSOR_COUNT))

    def log_action(self, event: events.AuditEvent, aggregation: AggregationParameters | None = None) -> None:
        """Log an authorized action, with the site and the orchestrator observing each other's heads."""
        context = self._logged_context | {"time": datetime.now(UTC).isoformat()}
        self.home.log.observe_head(self._orchestrator.log.get_head())
        self._append(event, context | ({"sum": dict(aggregation)} if aggregation else {}))
        self._orchestrator.log.observe_head(self.home.log.get_head())

    def _append(self, event: events.AuditEvent, context: dict[str, Any]) -> None:
        """Write `event` as `Authorization.log_events` does, without checking the policy."""
        data = event.to_data() | {"policy": self._policy_digest, "occasion": context}
        self.home.log.append_entries(STUDY.digest, {event.kind: data})


def write_logs(directory: Path, entry_count: int, single_log: bool) -> Path:
    """Write about `entry_count` entries to five logs, or to one if `single_log`; return the path."""
    with disable_fsync():
        orchestrator = _create_home(directory, "hub", "orchestrator")
        sites = [_create_home(directory, f"site-{number}", "site") for number in range(SITE_COUNT)]
        writers = [_SiteLogWriter(site, orchestrator, sites) for site in sites[: 1 if single_log else SITE_COUNT]]
        for number in range(1, entry_count // (5 if single_log else 5 * SITE_COUNT + 5) + 1):
            context, survivors, state = (secrets.token_hex(32) for _ in range(3))
            aggregation = AggregationParameters(threshold=3, share=1 / 3, number=number)
            orchestrator.log.append(events.CohortInvited(round=number, query="train", context=context), STUDY.digest)
            for event in (
                events.KeysShared(
                    round=number, context=context, epoch=1, cohort=SITE_COUNT, weight=1000, query="train"
                ),
                events.InputUploaded(round=number, byte_count=201_000, is_clipped=False),
                events.SurvivorsSigned(round=number, survivors=SITE_COUNT, survivors_hash=survivors),
            ):
                for writer in writers:
                    writer.log_action(event, aggregation)
                orchestrator.log.flush()
            disclosure = events.SharesDisclosed(round=number, seeds_of=tuple(range(SITE_COUNT)), keys_of=())
            for writer in writers:
                writer.log_action(disclosure, aggregation)
            orchestrator.log.append(events.UploadsSummed(round=number, survivors=SITE_COUNT), STUDY.digest)
            for writer in writers:
                writer.log_action(events.SumApplied(round=number, survivors=SITE_COUNT, state=state))
    return sites[0].root if single_log else directory


def _time_signature_checks(path: Path) -> float:
    """Return the CPU seconds to verify every signature under `path`, excluding reading and hashing."""
    checks = []
    for log_path in path.rglob("audit.jsonl"):
        card = PartyHome(log_path.parent).card
        key = Ed25519PublicKey.from_public_bytes(card.signing_key)
        with log_path.open("rb") as file:
            for index, (digest, signature) in enumerate(parse_line(line[:-1]) for line in file):
                content = SignedLogHead.build_signed_bytes(card.id, index, digest)
                checks.append((key, signature, DomainTag.ENTRY.add_prefix(content)))
    start_time = time.process_time()
    for key, signature, content in checks:
        key.verify(signature, content)
    return time.process_time() - start_time


def _time_verification(path: Path) -> tuple[float, int, float]:
    """Return the CPU seconds, entry count and peak RSS in MB of verifying `path`."""
    start_time = time.process_time()
    result = verify_logs(path)
    seconds = time.process_time() - start_time
    if not result.ok:
        raise SystemExit(f"A valid log failed verification: {result.findings[0]}")
    peak_megabytes = getrusage(RUSAGE_SELF).ru_maxrss / (1e6 if platform == "darwin" else 1e6 / 1024)
    return seconds, sum(summary.entries for summary in result.logs), peak_megabytes


def _measure_cpu_ms(function: Callable[[], object]) -> float:
    start_time = time.process_time()
    function()
    return 1000 * (time.process_time() - start_time)


def _time_browsing(path: Path) -> dict[str, float]:
    """Return CPU milliseconds by operation. Filters with few matches must scan the whole log."""
    home, now = PartyHome(path), datetime.now(UTC)
    filters = {
        "newest page": LogFilter(),
        "page of a rare kind": LogFilter(kinds=[events.StudyGranted.kind]),
        "page of an absent study": LogFilter(study="f" * 64),
        "page of an absent party": LogFilter(party_id="f" * 32),
        "page of an empty period": LogFilter(until=now - timedelta(days=1)),
    }
    durations = {
        label: _measure_cpu_ms(lambda log_filter=log_filter: read_page(home.log.path, log_filter, NameResolver()))  # type: ignore[misc]
        for label, log_filter in filters.items()
    }
    verifier = IncrementalVerifier(home.log.path)
    verifier.verify_log()
    durations["verdict again, unchanged"] = _measure_cpu_ms(verifier.verify_log)
    home.log.append(events.HeadsWitnessed())
    return durations | {"verdict again, after an entry": _measure_cpu_ms(verifier.verify_log)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", type=int, default=100_000)
    entry_count = parser.parse_args().entries
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for label, single_log in (("five logs", False), ("one log", True)):
            with tempfile.TemporaryDirectory() as directory:
                path = pool.submit(write_logs, Path(directory), entry_count, single_log).result()
                baseline_before = pool.submit(_time_signature_checks, path).result()
                seconds, verified_count, megabytes = pool.submit(_time_verification, path).result()
                baseline = (baseline_before + pool.submit(_time_signature_checks, path).result()) / 2
                print(
                    f"{label}, {verified_count:,} entries: verify {seconds:.1f} s, signatures {baseline:.1f} s, "
                    f"ratio {seconds / baseline:.2f} (at most 2); peak {megabytes:.0f} MB (under 300)",
                    flush=True,
                )
                for operation, milliseconds in pool.submit(_time_browsing, path).result().items() if single_log else ():
                    print(f"  {operation}: {milliseconds:.0f} ms")


if __name__ == "__main__":
    main()
