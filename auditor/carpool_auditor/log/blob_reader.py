"""Verified reading of the blobs (policies, specs, code and lists) that a log references by digest."""

import re
from pathlib import Path

from carpool_auditor.checks.findings import MALFORMED_DATA_ERRORS, CheckFailedError, require
from carpool_core.common.atomic_io import read_file
from carpool_core.errors import CarpoolError
from carpool_core.identity.blob_store import BLOB_DIRECTORY
from carpool_core.study.bundle import Study, abbreviate_digest, compute_sha256
from carpool_core.study.grants import Grant
from carpool_policy.schema import Policy

MAX_BLOB_BYTES = 16_000_000
_DIGEST_PATTERN = re.compile(r"[0-9a-f]{64}")


class BlobReader:
    """Reads the content-addressed files of the home or export at `root`."""

    def __init__(self, root: Path) -> None:
        self.directory = root / BLOB_DIRECTORY

    def list_digests(self) -> list[str]:
        """Return the sorted file names that are SHA-256 hex digests."""
        return sorted(path.name for path in self.directory.glob("*") if _DIGEST_PATTERN.fullmatch(path.name))

    def read_blob(self, digest: str) -> bytes:
        """Return the blob's content; raise CheckFailedError if it is missing, unreadable or altered."""
        require(_DIGEST_PATTERN.fullmatch(digest), "kept", "it names a stored file by something that is not a digest")
        require((self.directory / digest).is_file(), "kept", f"the stored file {abbreviate_digest(digest)} is missing")
        try:
            content = read_file(self.directory / digest, MAX_BLOB_BYTES)
        except CarpoolError:
            raise _build_error(digest, "cannot be read") from None
        require(compute_sha256(content) == digest, "kept", f"the stored file {abbreviate_digest(digest)} was altered")
        return content

    def load_policy(self, digest: str) -> Policy:
        """Return the policy stored under `digest`; raise CheckFailedError if it is missing or invalid."""
        try:
            return Policy.model_validate_json(self.read_blob(digest))
        except MALFORMED_DATA_ERRORS:
            raise _build_error(digest, "is not a policy that this release reads") from None

    def load_study(self, grant: Grant) -> Study:
        """Return the study that `grant` references; raise CheckFailedError if its code or spec is bad."""
        study = Study(self.read_blob(grant.code), self.read_blob(grant.spec), grant.start)
        try:
            _ = study.spec
        except CarpoolError:
            raise _build_error(grant.spec, "is not a spec that this release reads") from None
        return study


def _build_error(digest: str, problem: str) -> CheckFailedError:
    return CheckFailedError("kept", f"the stored file {abbreviate_digest(digest)} {problem}")
