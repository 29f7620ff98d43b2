"""One study's files at a site. No other module names them."""

import hmac
import secrets
from datetime import UTC, datetime
from functools import cached_property
from typing import Annotated, Literal

from pydantic import Field

from carpool_core.common.atomic_io import has_content, read_file, write_atomic
from carpool_core.common.serialization import Digest, FrozenModel, Name, PartyId
from carpool_core.common.versioning import Version2
from carpool_core.errors import CarpoolError
from carpool_core.forecasting.metrics import ErrorMetrics
from carpool_core.identity.audit_events import Attribution
from carpool_core.identity.home import PartyHome
from carpool_core.study.bundle import MAX_FILE_BYTES, Study, abbreviate_digest
from carpool_core.study.grants import Grant, Receipt

WORKER_OUTPUT_FILE = "worker-output.txt"  # may contain readings, so erasure deletes it

type SiteStudyStatus = Literal["waiting", "approved", "denied", "revoked", "finished", "withdrawn"]


class StudyRequest(FrozenModel):
    """Who submitted the study and when (request.json)."""

    version: Literal[1] = 1
    name: Name
    orchestrator: PartyId
    received: datetime


class Decision(FrozenModel):
    """The latest decision on the study (decision.json)."""

    version: Version2 = 2
    verdict: Literal["approved", "denied", "revoked"]
    grant: Grant | None = None  # retained after revocation, to show what was last approved
    reason: str = ""
    attribution: Attribution | None = None  # None for an automatic approval, and in version 1


class SiteProgress(FrozenModel):
    """The site's counters and errors for one study (progress.json)."""

    overwrite_in_place = True

    version: Version2 = 2
    rounds: int = 0  # rounds applied to this site's copy of the model
    sums: int = 0  # secure sums that this site took part in
    bytes_sent: int = 0
    # Both errors are the shared model's, on the private copy.
    pooled_validation_error: float | None = None
    own_validation_error: float | None = None
    last_error: Annotated[str | None, Field(alias="trouble")] = None  # detail of the latest refusal
    final_state: Digest | None = None  # the study's final state, set when it is closed
    finalized_state: Annotated[Digest | None, Field(alias="kept_state")] = None  # the site model's source
    test: dict[str, ErrorMetrics] = {}  # only in format version 1; see SiteResults

    @property
    def pending_final_state(self) -> bytes | None:
        """The final state's digest if the site has not accepted that state yet, else None."""
        return bytes.fromhex(self.final_state) if self.final_state and not self.finalized_state else None


class SiteStudyStore:
    """Access to `studies/<digest>/` in a site's home. The directory need not exist."""

    def __init__(self, home: PartyHome, digest: str) -> None:
        self._home = home
        self.digest = digest
        self.directory = home.root / "studies" / digest
        self.model_path = self.directory / "model.safetensors"
        self.worker_output_path = self.directory / WORKER_OUTPUT_FILE
        self.progress_path = self.directory / "progress.json"
        self.coverage_path = self.directory / "coverage.json"
        self.counters_path = self.directory / "tally.json"
        self.membership_path = self.directory / "membership.json"
        self.cluster_point_path = self.directory / "point.json"
        self.best_state_path = self.directory / "best.safetensors"
        self.single_use_path = self.directory / "uploaded.txt"
        self.sampling_key_path = self.directory / "sampling.key"
        # The local worker's results. Nothing that answers another party reads them.
        self.baseline_path = self.directory / "baseline.safetensors"
        self.results_path = self.directory / "results.json"
        self.build_lock_path = self.directory / "build.lock"
        self.logged_read_path = self.directory / "read.json"
        self.checkpoint_directory = self.directory / "states"
        self.local_parameters_path = self.directory / "local.safetensors"
        self.decision_path = self.directory / "decision.json"
        self.receipt_path = self.directory / "receipt.json"
        self._request_path, self._submission_directory = self.directory / "request.json", self.directory / "request"
        self._grant_cache: tuple[bytes, Grant, Study] | None = None

    def __str__(self) -> str:
        return f"{self.request.name} ({abbreviate_digest(self.digest)})"

    @property
    def exists(self) -> bool:
        return self._request_path.exists()

    @cached_property
    def request(self) -> StudyRequest:
        return StudyRequest.load(self._request_path)

    def save_request(self, study: Study, orchestrator: str) -> None:
        """Store the submitted files, then the request, whose presence makes the study exist."""
        study.write(self._submission_directory)
        request = StudyRequest(name=study.spec.name, orchestrator=orchestrator, received=datetime.now(UTC))
        request.save(self._request_path)

    def load_submitted_study(self) -> Study:
        """Read the submitted files. Raise CarpoolError if they no longer match the digest."""
        return self._verify_digest(Study.read(self._submission_directory))

    def load_grant(self) -> tuple[Grant, Study] | None:
        """Return the active grant and the study that it names, or None unless the study is approved.

        This copy is the only code that runs. Raise CarpoolError if the grant or the files fail verification.
        """
        if self._grant_cache is None or not has_content(self.decision_path, self._grant_cache[0]):
            try:
                content = self.decision_path.read_bytes()
            except FileNotFoundError:
                return None
            decision = self.load_decision()
            if decision is None or decision.verdict != "approved" or (grant := decision.grant) is None:
                return None
            if not grant.verify_signer(self._home.card, self.digest):
                raise CarpoolError(f"The grant for {self} is not this site's", "Review and approve the study again")
            self._grant_cache = content, grant, self.load_granted_study(grant)
        return self._grant_cache[1:]

    def load_granted_study(self, grant: Grant) -> Study:
        """Read the blobs that `grant` names. Raise CarpoolError if they do not match the digest."""
        code, spec = (self._home.blobs.read(part, MAX_FILE_BYTES) for part in (grant.code, grant.spec))
        return self._verify_digest(Study(code, spec, grant.start))

    def _verify_digest(self, study: Study) -> Study:
        if study.digest != self.digest:
            raise CarpoolError(
                f"The files of {self} were changed after it was submitted, so they will not run",
                "Deny or revoke it, and find out who changed them",
            )
        return study

    def load_decision(self) -> Decision | None:
        """Return the latest decision, or None if there is none yet."""
        return Decision.load_optional(self.decision_path)

    def load_receipt(self) -> Receipt | None:
        """Return the receipt, or None if the study has not been closed."""
        return Receipt.load_optional(self.receipt_path)

    def load_progress(self) -> SiteProgress:
        """Return the saved progress, or zero counters if none is saved."""
        return SiteProgress.load_optional(self.progress_path) or SiteProgress()

    def derive_secret(self, label: str) -> bytes:
        """Return a secret for `label` specific to this site and study. The caller must hold the decision lock."""
        if not self.sampling_key_path.exists():
            write_atomic(self.sampling_key_path, secrets.token_bytes(32))
        return hmac.digest(read_file(self.sampling_key_path), label.encode(), "sha256")

    def get_status(self) -> SiteStudyStatus:
        """Derive the status from the decision and the receipt on disk."""
        decision, is_closed = self.load_decision(), self.load_receipt() is not None
        if decision is None:
            return "withdrawn" if is_closed else "waiting"
        return "finished" if is_closed and decision.verdict == "approved" else decision.verdict
