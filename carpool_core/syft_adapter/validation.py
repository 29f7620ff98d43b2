"""Validation of slot contents. Syft processes a peer's content only after it passes these checks.

Each check raises ValueError, or the exception of the underlying parser.
"""

import gzip
import hashlib
import io
import re
import tarfile
from collections.abc import Mapping
from typing import Any

import msgpack
import yaml
from syft.sync.events.file_change_event import FileChangeEventsMessage
from syft.sync.messages.proposed_filechange import ProposedFileChangesMessage
from syft.sync.utils.path_filters import is_excluded_path
from syft.sync.utils.syftbox_utils import get_event_hash_from_content
from syft.sync.version.version_info import VersionInfo
from syft_datasets.models import Dataset
from syft_job.models import JobState, JobSubmissionMetadata

DIGEST_PATTERN = "[0-9a-f]{64}"
MAX_FILES = 32
MAX_CONTENT_BYTES = 1 << 20  # total for the files of a job or a mock dataset
MAX_RECEIPT_BYTES = 256 << 10
MAX_TEXT_LENGTH = 4000  # characters in a name, summary or reason
MAX_UNPACKED_BYTES = 2 << 20
_MAX_YAML_BYTES = 128 << 10

METADATA_FILE = "dataset.yaml"
# The only files sent from a site's job directory, by slot kind.
REVIEW_FILES = {"state": "state.yaml", "receipt": "outputs/receipt.json"}


def get_job_directory(section: str, submitter: str, name: str) -> str:
    """Return the path of job `name` relative to a datasite. `section` is "inbox" or "review"."""
    return f"app_data/job/{section}/{submitter}/v1/{name}"


def compute_dataset_tag(name: str) -> str:
    """Return a tag for `name` that is safe on any file system; Syft uses it as a directory name."""
    slug = re.sub("[^a-z0-9]+", "-", name.lower())[:40]
    return f"{slug}-{hashlib.sha256(name.encode()).hexdigest()[:16]}"


def check_files(files: Mapping[str, bytes]) -> None:
    """Require UTF-8 files with safe, distinct names, within `MAX_FILES` and `MAX_CONTENT_BYTES`."""
    _require(0 < len(files) <= MAX_FILES, f"there must be 1 to {MAX_FILES} files")
    _require(sum(map(len, files.values())) <= MAX_CONTENT_BYTES, f"the files exceed {MAX_CONTENT_BYTES} bytes")
    _require(len({name.lower() for name in files}) == len(files), "two file names differ only in case")
    for name, content in files.items():
        is_valid_name = re.fullmatch(r"\w[\w.-]{0,99}", name, re.ASCII) and not is_excluded_path(name)
        is_reserved = name.lower() == METADATA_FILE or name.lower().endswith("syft.pub.yaml")
        _require(is_valid_name and not is_reserved, f"{name[:100]!r} cannot be a file's name")
        try:
            content.decode()
        except UnicodeDecodeError:
            raise ValueError(f"{name} is not UTF-8 text") from None


def check_text(text: str) -> None:
    """Require at most `MAX_TEXT_LENGTH` characters that can be encoded as UTF-8."""
    _require(len(text) <= MAX_TEXT_LENGTH, f"a text exceeds {MAX_TEXT_LENGTH} characters")
    text.encode()  # rejects lone surrogates


def unpack_archive(data: bytes) -> bytes:
    """Return the only file in a Syft tar.gz, up to `MAX_UNPACKED_BYTES`. Syft's reader has no size limit."""
    archive = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_UNPACKED_BYTES + 1)
    _require(len(archive) <= MAX_UNPACKED_BYTES, f"the unpacked archive exceeds {MAX_UNPACKED_BYTES} bytes")
    with tarfile.open(fileobj=io.BytesIO(archive), mode="r:") as tar:
        (member,) = tar.getmembers()
    _require(member.type == tarfile.REGTYPE and not member.pax_headers, "the archive member is not a regular file")
    _require(member.name == "proposed_file_changes.json", f"unexpected archive member {member.name[:100]!r}")
    return archive[member.offset_data :][: member.size]


def parse_hello(content: bytes) -> Any:
    """Return the peer's `VersionInfo` without its install source, which Syft would put in a shell script."""
    version = VersionInfo.model_validate_json(content)
    _require(re.fullmatch(r"(\d{1,4}\.){2}\d{1,4}", version.syft_client_version, re.ASCII), "invalid Syft version")
    return version.model_copy(update={"syft_client_install_source": "syft"})


def parse_listing(content: bytes, tag: str) -> dict[str, bytes]:
    """Return the validated public files of dataset `tag`; the result is empty for a withdrawn dataset."""
    _require(re.fullmatch("[a-z0-9-]{17,57}", tag), f"invalid dataset tag {tag!r}")
    files: dict[str, bytes] = msgpack.unpackb(content, max_map_len=MAX_FILES + 1, max_array_len=0)
    if files != {}:
        check_files({name: text for name, text in files.items() if name != METADATA_FILE})
        dataset = _parse_yaml(files[METADATA_FILE], Dataset)
        (name,) = dataset.tags
        check_text(name)
        check_text(dataset.summary)
        _require(compute_dataset_tag(name) == tag, f"the dataset name does not match tag {tag!r}")
    return files


def check_job(content: bytes, name: str, submitter: str, site: str) -> None:
    """Require one complete new job in the directory of `submitter`, the authenticated sender."""
    message = ProposedFileChangesMessage.model_validate_json(content)
    _require(message.sender_email == submitter, f"sender_email is not {submitter}")
    files = _extract_new_files(message.proposed_file_changes, get_job_directory("inbox", submitter, name), site)
    _require(all(change.old_hash is None for change in message.proposed_file_changes), "a change has an old_hash")
    _parse_yaml(files.pop("config.yaml"), JobSubmissionMetadata, submitted_by=submitter, datasite_email=site)
    _require(len(files.pop("run.sh")) <= MAX_TEXT_LENGTH, f"run.sh exceeds {MAX_TEXT_LENGTH} bytes")
    _require(all(path.startswith("code/") for path in files), "a file is outside code/")
    check_files({path.removeprefix("code/"): text for path, text in files.items()})


def check_review(content: bytes, kind: str, name: str, submitter: str, site: str) -> None:
    """Require the state or receipt of job `name` in the datasite of `site`, the authenticated sender."""
    message = FileChangeEventsMessage.model_validate_json(content)
    ((path, text),) = _extract_new_files(message.events, get_job_directory("review", submitter, name), site).items()
    _require(path == REVIEW_FILES[kind], f"a {kind} slot must contain {REVIEW_FILES[kind]}")
    _require(len(text) <= MAX_RECEIPT_BYTES, f"{path} exceeds {MAX_RECEIPT_BYTES} bytes")
    if kind == "state":
        state = _parse_yaml(text, JobState)
        _require(state.status.value in ("pending", "approved", "rejected", "done"), "unsupported job status")
        check_text(state.review_reason or "")


def _extract_new_files(changes: list[Any], directory: str, site: str) -> dict[str, bytes]:
    files = {}
    for change in changes:
        _require(change.datasite_email == site, f"datasite_email is not {site}")
        _require(not change.is_deleted, "a change deletes a file")
        _require(change.new_hash == get_event_hash_from_content(change.content), "new_hash does not match the content")
        path = change.path_in_datasite.relative_to(directory).as_posix()
        files[path] = change.content.encode() if isinstance(change.content, str) else change.content
    _require(len(files) == len(changes), "two changes have the same path")
    return files


def _parse_yaml(text: bytes, model: Any, **extra_fields: str) -> Any:
    """Parse `text` into `model`. Reject aliases and deep nesting, which make a small file expensive."""
    _require(len(text) <= _MAX_YAML_BYTES, f"the YAML metadata exceeds {_MAX_YAML_BYTES} bytes")
    collection_count = 0
    for event_index, event in enumerate(yaml.parse(text, yaml.CSafeLoader)):
        collection_count += isinstance(event, yaml.CollectionStartEvent)
        _require(not isinstance(event, yaml.AliasEvent), "the YAML metadata contains an alias")
        _require(event_index < 200 and collection_count < 8, "the YAML metadata exceeds 200 events or 7 collections")
    return model(**yaml.load(text, yaml.CSafeLoader), **extra_fields)


def _require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)
