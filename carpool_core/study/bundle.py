"""The study bundle: code, spec and initial weights, identified by one digest."""

import hashlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Self

from carpool_core.common.atomic_io import read_file, write_atomic
from carpool_core.errors import CarpoolError
from carpool_core.study.spec import StudySpec
from carpool_core.study.toml_reader import parse_toml

CODE_FILE, SPEC_FILE, START_FILE = "model.py", "study.toml", "start.sha256"
MAX_FILE_BYTES = 200_000


def compute_sha256(content: bytes) -> str:
    """Return the SHA-256 of `content` in hexadecimal."""
    return hashlib.sha256(content).hexdigest()


def compute_study_digest(code_digest: str, spec_digest: str, start_digest: str) -> str:
    """Return the digest that identifies a study, from the hexadecimal digests of its three parts."""
    return compute_sha256(f"carpool study 1\n{code_digest}\n{spec_digest}\n{start_digest}\n".encode())


@lru_cache(maxsize=8)  # a study is read again for each check, and its list of sites can be long
def _parse_spec(content: bytes) -> StudySpec:
    return parse_toml(StudySpec, content, SPEC_FILE)


@dataclass(frozen=True)
class Study:
    """The exact bytes of model.py and study.toml, and the digest of the initial model."""

    code_file: bytes
    spec_file: bytes
    start_digest: str  # SHA-256 of the initial weights, or the digest of an earlier study's final state

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> Self:
        """Validate the files without executing the code. Raise CarpoolError if any is missing or invalid."""
        remedy = f"A study is {CODE_FILE}, {SPEC_FILE} and {START_FILE}, in UTF-8, each under {MAX_FILE_BYTES:,} bytes"
        if files.keys() != {CODE_FILE, SPEC_FILE, START_FILE} or max(map(len, files.values())) > MAX_FILE_BYTES:
            raise CarpoolError("These files are not a study", remedy)
        if not re.fullmatch(rb"[0-9a-f]{64}\n", files[START_FILE]):
            raise CarpoolError(f"{START_FILE} holds no digest", remedy)
        study = cls(files[CODE_FILE], files[SPEC_FILE], files[START_FILE].decode().strip())
        _ = study.spec, study.code
        if not study.spec.has_model and study.code_file:
            raise CarpoolError("A statistics study has no code", f"Remove {CODE_FILE}")
        return study

    @classmethod
    def read(cls, directory: Path) -> Self:
        """Load and validate the study's three files from `directory`."""
        names = (CODE_FILE, SPEC_FILE, START_FILE)
        return cls.from_files({name: read_file(directory / name, MAX_FILE_BYTES) for name in names})

    def write(self, directory: Path) -> None:
        """Write the study's three files to `directory`, each atomically."""
        for name, content in self.files.items():
            write_atomic(directory / name, content)

    @property
    def files(self) -> dict[str, bytes]:
        """The content of the study's three files, by file name."""
        return {CODE_FILE: self.code_file, SPEC_FILE: self.spec_file, START_FILE: f"{self.start_digest}\n".encode()}

    @cached_property
    def spec(self) -> StudySpec:
        """The parsed study.toml."""
        return _parse_spec(self.spec_file)

    @cached_property
    def code(self) -> str:
        """The text of model.py, as it is reviewed and executed."""
        return decode_code(self.code_file)

    @cached_property
    def code_digest(self) -> str:
        """The SHA-256 of model.py, as a policy lists it under `code.approved`."""
        return compute_sha256(self.code_file)

    @cached_property
    def digest(self) -> str:
        """The identifier of the study, which covers its code, spec and initial model."""
        return compute_study_digest(self.code_digest, compute_sha256(self.spec_file), self.start_digest)

    @cached_property
    def terms_digest(self) -> str:
        """A digest of the code and the spec without its dates and initial model. Renewals share it."""
        return compute_sha256(self.code_digest.encode() + self.spec.serialize_terms())

    def is_renewal_of(self, previous: Study, load_base: Callable[[str, str], Study | None] = lambda *_: None) -> bool:
        """Return whether this study is `previous` with other dates, or ends a chain of retrains of such a study.

        `load_base(digest, state)` returns the study `digest` if it is still granted and ended with `state`.
        """
        study: Study | None = self
        while study and study.terms_digest == previous.terms_digest:
            if (study.spec.start_from, study.start_digest) == (previous.spec.start_from, previous.start_digest):
                return True
            study = load_base(study.spec.start_from, study.start_digest) if study.spec.start_from else None
        return False

    def is_variant_of(self, other: Study) -> bool:
        """Return whether the two could be renewals of one study, so that rejecting one stops the other's renewal."""
        may_share_start = self.start_digest == other.start_digest or self.spec.start_from or other.spec.start_from
        return self.terms_digest == other.terms_digest and bool(may_share_start)


def decode_code(content: bytes) -> str:
    """Decode model.py as UTF-8 with normalized line endings. Raise CarpoolError if it is not UTF-8.

    Review and execution both use this text, so no encoding declaration or line ending can make them differ.
    """
    try:
        return content.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError:
        raise CarpoolError(f"{CODE_FILE} is not saved as UTF-8", "Save it as UTF-8") from None


def abbreviate_digest(digest: str) -> str:
    """Return the first 12 characters of `digest`, for display."""
    return digest[:12]


def find_study(
    identifier: str, names: Mapping[str, str], list_command: str, load_study: Callable[[str], Study] | None = None
) -> str:
    """Return the digest for a study name or digest prefix. `names` maps digests to names, oldest first.

    A name that renewals share means the latest. Without `load_study`, all studies of one name count as renewals.
    Raise CarpoolError if `identifier` is ambiguous, or if nothing matches; that remedy names `list_command`.
    """
    prefix = identifier.lower().removeprefix("sha256:")
    matches = [digest for digest, name in names.items() if name == identifier or (prefix and digest.startswith(prefix))]
    if not matches:
        raise CarpoolError(f"There is no study {identifier!r} here", f"`{list_command}` lists them")
    if len(matches) > 1:
        is_shared_name = all(names[digest] == identifier for digest in matches)
        if is_shared_name and (not load_study or len({load_study(digest).terms_digest for digest in matches}) == 1):
            return matches[-1]
        alternatives = " or ".join(map(abbreviate_digest, sorted(matches)))
        raise CarpoolError(f"{identifier!r} could mean {alternatives}", "Give more of the digest")
    return matches[0]
