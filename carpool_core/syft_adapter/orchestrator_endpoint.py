"""An orchestrator's Syft endpoint."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any

import msgpack
from syft_job.job_ref import JobRef

from carpool_core.errors import CarpoolError
from carpool_core.syft_adapter import validation
from carpool_core.syft_adapter.endpoint import ARCHIVE_BATCH_SIZE, SyftEndpoint
from carpool_core.syft_adapter.keys import get_syft_name
from carpool_core.syft_adapter.site_endpoint import SyftJobStatus

_RUN_SCRIPT = "#!/bin/sh\necho 'This job runs only in a carpool worker, under a grant.' >&2\nexit 1\n"


@dataclass(frozen=True)
class SyftDatasetListing:
    """A dataset that `site` has published, with the files of its mock dataset by name."""

    site: str
    name: str
    summary: str
    mock: dict[str, bytes]


@dataclass(frozen=True)
class JobResult:
    """A submitted job's status, with the site's review reason and receipt if it sent them."""

    status: SyftJobStatus
    reason: str | None
    receipt: bytes | None


_PENDING = JobResult("pending", None, None)


class OrchestratorEndpoint(SyftEndpoint):
    """Reads dataset listings, submits jobs and tracks their status."""

    _is_site = False

    def get_peered_sites(self) -> set[str]:
        """Return the ids of trusted sites that trust this party and run a compatible Syft version."""
        self.sync()
        return set(self._active_peers)

    def get_listings(self) -> list[SyftDatasetListing]:
        """Return copies of the published listings, sorted by site and name."""
        self.sync()
        listings = sorted(self._listings.values(), key=lambda listing: (listing.site, listing.name))
        return [replace(listing, mock=dict(listing.mock)) for listing in listings]

    def submit_job(self, site: str, name: str, files: Mapping[str, bytes]) -> None:
        """Submit a study's `files` to `site` under its digest `name`. Resubmitting a name has no effect.

        Raise CarpoolError if `files` or `name` is invalid, or `site` is not a peer.
        """
        if self._is_submitted(site, name):
            return
        try:
            validation.check_files(files)
            if "model.py" not in files or not re.fullmatch(validation.DIGEST_PATTERN, name):
                raise ValueError("it needs a model.py, and a digest for its name")
        except ValueError as error:
            raise CarpoolError(f"The study cannot be submitted: {error}", "Correct its files") from error
        if site not in self.get_peered_sites():
            raise CarpoolError(f"The site {site} is not a peer", "Trust each other's cards and let it answer")
        with self._use_client(), self._write_temp_files(files) as code_directory:
            job_client, site_name = self._client.job_client, get_syft_name(site)
            job_directory = job_client.submit_python_job(site_name, str(code_directory), name, entrypoint="model.py")
            (job_directory / "run.sh").write_text(_RUN_SCRIPT)
            ref = JobRef(site_name, self._name, name, "1")
            submission = job_client.manager.read_submission(ref)
            submission.code_path = None  # do not disclose a local path
            job_client.manager.write_submission(ref, submission)
            # Syft's push_job_files reads in text mode, which changes line endings and thus the digest.
            for file in filter(Path.is_file, job_directory.rglob("*")):
                path = file.relative_to(self._client.syftbox_folder)
                self._syncer.on_file_change(path, file.read_bytes(), process_now=False)
            self._syncer.process_file_changes_queue()
            self._syncer.datasite_watcher_cache.clear_cache()  # it would retain every message

    def get_job_result(self, site: str, name: str) -> JobResult | None:
        """Return the result of job `name` at `site`, or None if not submitted or `site` is untrusted.

        It is also None after `archive_jobs`, until the site reports a change.
        """
        if site not in self._peer_documents:
            return None
        self.sync()
        is_changed = (site, name) in self._job_results and self._is_submitted(site, name)
        if not is_changed and not self._spool.has_sent_value(site, f"job/{name}"):
            return None
        result = self._job_results.get((site, name), _PENDING)
        if result.status == "done" and result.receipt is None:  # the receipt has not arrived yet
            return replace(result, status="approved")
        return result if result.status in ("done", "rejected") else replace(result, receipt=None)

    def archive_jobs(self, jobs: Iterable[tuple[str, str]]) -> None:
        """Keep only the results of `jobs`, given as (site, name), and stop loading them at each start."""
        self.sync()
        slots, results = [], []
        for site, name in jobs:
            slots += [(site, f"{kind}/{name}") for kind in ("job", *validation.REVIEW_FILES)]
            results.append((site, name, msgpack.packb(astuple(self._load_result(site, name)))))
            self._job_results.pop((site, name), None)
            self._archived_names.add(name)
        self._spool.discard_values(slots, results)
        if len(self._archived_names) >= ARCHIVE_BATCH_SIZE:
            self._client = None
            self.sync()

    def _load_result(self, site: str, name: str) -> JobResult:
        """Return the latest result. A change to an archived job, such as a revocation, applies to its stored one."""
        if result := self._job_results.get((site, name)):
            return result
        packed = self._spool.get_local_value(site, name)
        return JobResult(*msgpack.unpackb(packed)) if packed else _PENDING

    def _is_submitted(self, site: str, name: str) -> bool:
        return self._spool.get_content_hash(site, f"job/{name}") is not None

    def _restore_state(self) -> None:
        self._listings: dict[tuple[str, str], SyftDatasetListing] = {}
        self._job_results: dict[tuple[str, str], JobResult] = {}
        self._archived_names: set[str] = set()  # of jobs whose files the client still has

    def _validate_slot(self, peer: str, kind: str, name: str, content: bytes) -> None:
        if kind == "dataset":
            validation.parse_listing(content, name)
        elif kind in validation.REVIEW_FILES and re.fullmatch(validation.DIGEST_PATTERN, name):
            validation.check_review(content, kind, name, self._name, get_syft_name(peer))
        else:
            raise ValueError(f"slot {kind}/{name} is not a listing, or the state or receipt of a job")

    def _process_slot(self, peer: str, kind: str, name: str, value: bytes) -> None:
        try:
            if kind == "dataset":
                self._read_listing(peer, name, validation.parse_listing(self._decrypt_value(peer, value), name))
            else:
                self._read_review(peer, kind, name, value)
        finally:
            self._syncer.datasite_watcher_cache.clear_cache()  # it would retain messages and replaced listings

    def _read_listing(self, site: str, tag: str, files: dict[str, bytes]) -> None:
        self._listings.pop((site, tag), None)
        if not files:
            return
        self._connection.set_incoming_listing(get_syft_name(site), tag, files)
        self._syncer.sync_down([get_syft_name(site)])
        dataset = self._client.dataset_manager.get(tag, datasite=get_syft_name(site))
        # Avoid dataset.mock_files: the site controls those paths, which can point to any local file.
        mock = {name: content for name, content in files.items() if name != validation.METADATA_FILE}
        self._listings[site, tag] = SyftDatasetListing(site, dataset.tags[0], dataset.summary, mock)

    def _read_review(self, site: str, kind: str, name: str, value: bytes) -> None:
        self._connection.inbox.append(value)
        self._syncer.sync_down([get_syft_name(site)])
        job_manager, ref = self._client.job_client.manager, JobRef(get_syft_name(site), self._name, name, "1")
        result = self._load_result(site, name)
        if kind == "state":
            state = job_manager.read_state(ref)
            result = replace(result, status=state.status.value, reason=state.review_reason)
        else:
            receipt_path = job_manager.review_dir(ref) / validation.REVIEW_FILES[kind]
            result = replace(result, receipt=receipt_path.read_bytes())
        self._job_results[site, name] = result

    @property
    def _syncer(self) -> Any:
        return self._client.sync_engine.datasite_watcher_syncer
