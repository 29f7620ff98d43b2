"""A site's Syft endpoint."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import msgpack
from syft_job.job import JobInfo
from syft_job.job_ref import JobRef
from syft_job.models import JobState, JobStatus

from carpool_core.errors import CarpoolError
from carpool_core.syft_adapter import validation
from carpool_core.syft_adapter.connection import build_listing_update
from carpool_core.syft_adapter.endpoint import ARCHIVE_BATCH_SIZE, SyftEndpoint
from carpool_core.syft_adapter.keys import get_syft_name
from carpool_core.syft_adapter.validation import compute_dataset_tag

type SyftJobStatus = Literal["pending", "approved", "rejected", "done"]

_PLACEHOLDER = {"README.txt": b"The readings stay in the site's own store, outside Syft.\n"}


@dataclass(frozen=True)
class SyftJob:
    """A submitted study. `name` is its claimed digest and `submitter` the orchestrator's party id."""

    name: str
    submitter: str
    files: dict[str, bytes]
    status: SyftJobStatus


class _Decision(NamedTuple):
    rejected: bool = False
    reason: str | None = None
    receipt: bytes | None = None


class SiteEndpoint(SyftEndpoint):
    """A Syft datasite that publishes mock datasets, receives jobs and reports the owner's decisions."""

    _is_site = True

    def publish_dataset(self, name: str, summary: str, mock: Mapping[str, bytes]) -> None:
        """Publish or replace the listing of `name` for all trusted orchestrators.

        Raise CarpoolError if `name`, `summary` or the `mock` files fail validation.
        """
        try:
            validation.check_text(name)
            validation.check_text(summary)
            validation.check_files(mock)
        except ValueError as error:
            cause = f"The dataset {name[:100]!r} cannot be listed: {error}"
            raise CarpoolError(cause, "List a few small text files") from error
        self._store_listing(compute_dataset_tag(name), msgpack.packb((name, summary, dict(sorted(mock.items())))))

    def withdraw_dataset(self, name: str) -> None:
        """Withdraw the listing of `name`, if there is one."""
        if self._spool.get_local_value(self._party, tag := compute_dataset_tag(name)):
            self._store_listing(tag, b"")

    def get_jobs(self) -> list[SyftJob]:
        """Return copies of the jobs of trusted orchestrators, oldest first for each submitter.

        Ended jobs are archived in batches. Those come first and have no `files`, but their decision can change.
        """
        self.sync()
        return [replace(job, files=dict(job.files)) for job in (self._archived_jobs | self._jobs).values()]

    def approve_job(self, job: SyftJob, digest: str) -> None:
        """Approve `job` for `digest`. A finished job stays finished; a rejected one loses its receipt."""
        previous = self._load_decision(job)
        self._store_decision(job, _Decision(False, f"sha256:{digest}", None if previous.rejected else previous.receipt))

    def reject_job(self, job: SyftJob, reason: str) -> None:
        """Reject `job`, with `reason` truncated to `MAX_TEXT_LENGTH` characters."""
        reason = reason[: validation.MAX_TEXT_LENGTH].encode(errors="replace").decode()
        self._store_decision(job, _Decision(True, reason, self._load_decision(job).receipt))

    def deposit_receipt(self, job: SyftJob, receipt: bytes) -> None:
        """Finish `job` and send `receipt`. A rejected job stays rejected, but the receipt is still sent.

        Raise CarpoolError unless `receipt` is UTF-8 within `MAX_RECEIPT_BYTES`.
        """
        try:
            validation.check_files({"receipt.json": receipt})
            if len(receipt) > validation.MAX_RECEIPT_BYTES:
                raise ValueError(f"it exceeds {validation.MAX_RECEIPT_BYTES} bytes")
        except ValueError as error:
            raise CarpoolError(f"The receipt cannot be sent: {error}", "Send a short text") from error
        self._store_decision(job, self._load_decision(job)._replace(receipt=receipt))

    def _store_listing(self, tag: str, listing: bytes) -> None:
        if self._spool.get_local_value(self._party, tag) != listing:
            self._spool.set_local_value(self._party, tag, listing)
            if self._client is not None or self._peer_documents:
                with self._use_client():
                    self._publish_listing(tag)

    def _publish_listing(self, tag: str) -> None:
        if tag in self._connection.published_files:
            self._client.delete_dataset(tag, require_confirmation=False, sync=False)
        if not (listing := self._spool.get_local_value(self._party, tag)):
            recipients = [peer for peer in self._peer_documents if self._spool.get_content_hash(peer, f"dataset/{tag}")]
            self._connection.outbox.extend(build_listing_update(get_syft_name(peer), tag, {}) for peer in recipients)
            return
        name, summary, mock = msgpack.unpackb(listing)
        with self._write_temp_files(mock) as mock_path, self._write_temp_files(_PLACEHOLDER) as private_path:
            self._client.create_dataset(tag, mock_path, private_path, summary=summary, tags=[name], sync=False)
        self._client.share_dataset(tag, list(self._connection.peer_documents), sync=False)

    def _load_decision(self, job: SyftJob) -> _Decision:
        packed = self._spool.get_local_value(job.submitter, job.name)
        return _Decision(*msgpack.unpackb(packed)) if packed else _Decision()

    def _store_decision(self, job: SyftJob, decision: _Decision) -> None:
        if decision != self._load_decision(job):
            if self._spool.unarchive_slot(job.submitter, key := f"job/{job.name}"):
                self._unread_keys.setdefault(job.submitter, {})[key] = None
            self._spool.set_local_value(job.submitter, job.name, msgpack.packb(decision))
            with self._use_client():
                if cached_job := self._jobs.get((job.submitter, job.name)):
                    self._apply_decision(cached_job)

    def _apply_decision(self, job: SyftJob) -> None:
        """Apply the stored decision to Syft's job, starting from pending: Syft has no reverse transitions."""
        rejected, reason, receipt = decision = self._load_decision(job)
        client, ref = self._client.job_client, JobRef(self._name, get_syft_name(job.submitter), job.name, "1")
        submission = client.manager.read_submission(ref)
        job_info = JobInfo(submission, JobState(status=JobStatus.PENDING), self._name, client, ref)
        if not rejected and decision != _Decision():
            job_info.approve(reason=reason)
        if receipt is not None:
            with self._write_temp_files({"receipt.json": receipt}) as directory:
                job_info.accept_by_depositing_result(str(directory / "receipt.json"))
        if rejected:
            job_info = JobInfo(submission, JobState(status=JobStatus.PENDING), self._name, client, ref)
            job_info.reject(reason=reason)
        self._jobs[job.submitter, job.name] = replace(job, status=job_info.status)
        self._needs_sync |= job_info.status != "pending"

    def _restore_state(self) -> None:
        self._jobs: dict[tuple[str, str], SyftJob] = {}
        self._archived_jobs: dict[tuple[str, str], SyftJob] = {}
        for peer in self._peer_documents:
            for key in self._spool.list_received_keys(peer, archived=True):
                job = SyftJob(key.removeprefix("job/"), peer, {}, "rejected")
                is_rejected = self._load_decision(job).rejected
                self._archived_jobs[peer, job.name] = job if is_rejected else replace(job, status="done")
        self._needs_sync = False
        for tag in self._spool.list_local_keys(self._party):
            self._publish_listing(tag)

    def _validate_slot(self, peer: str, kind: str, name: str, content: bytes) -> None:
        if kind != "job" or not re.fullmatch(validation.DIGEST_PATTERN, name):
            raise ValueError(f"slot {kind}/{name} is not a job")
        if self._spool.has_slot(peer, f"job/{name}"):
            raise ValueError(f"job {name} cannot be changed once submitted")
        validation.check_job(content, name, get_syft_name(peer), self._name)

    def _process_slot(self, peer: str, kind: str, name: str, value: bytes) -> None:
        self._connection.inbox.append(value)
        self._client.sync_engine.datasite_owner_syncer.sync([get_syft_name(peer)], recompute_hashes=False)
        job_path = validation.get_job_directory("inbox", get_syft_name(peer), name)
        paths = sorted((self._client.syftbox_folder / self._name / job_path / "code").iterdir())
        self._apply_decision(SyftJob(name, peer, {path.name: path.read_bytes() for path in paths}, "pending"))

    def _flush_outbox(self) -> None:
        if self._needs_sync:
            self._needs_sync = False
            self._client.sync_engine.datasite_owner_syncer.sync(list(self._connection.peer_documents))
        super()._flush_outbox()
        ended = [
            (job.submitter, f"job/{job.name}") for job in self._jobs.values() if job.status in ("rejected", "done")
        ]
        if len(ended) >= ARCHIVE_BATCH_SIZE:
            self._spool.archive_slots(ended)
            self._client = None
