"""Recent form submissions and their pages, so that a double click, Back and reloading repeat no action."""

import asyncio
import secrets
import threading
from collections import OrderedDict
from dataclasses import dataclass, field

from carpool_core.errors import CarpoolError

_MAX_ENTRIES = 32


@dataclass
class Submission:
    """One form as rendered and filled in. `redirect` is set once its action has succeeded."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    redirect: tuple[str, str] | None = None  # path and message


@dataclass(frozen=True)
class FormPage:
    """The preview, question or error that a form led to."""

    template: str
    error: CarpoolError | None
    values: dict[str, object]
    status_code: int


class RepeatedSubmission(Exception):
    """A form that has already succeeded was submitted again; the arguments are its `Submission.redirect`."""


class FormHistory:
    """Keeps the last _MAX_ENTRIES submissions and pages in memory. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._submissions: OrderedDict[str, Submission] = OrderedDict()
        self._pages: OrderedDict[str, FormPage] = OrderedDict()

    def get_submission(self, key: str) -> Submission:
        """Return the submission with `key`, creating it if it is new."""
        return self._insert_entry(self._submissions, key, Submission())

    def add_page(self, page: FormPage) -> str:
        """Store `page` and return its random id."""
        self._insert_entry(self._pages, page_id := secrets.token_hex(8), page)
        return page_id

    def find_page(self, page_id: str) -> FormPage | None:
        """Return the page with `page_id`, or None if it was discarded."""
        return self._pages.get(page_id)

    def discard_pages(self) -> None:
        """Discard every page, since one may name erased sensors or devices."""
        with self._lock:
            self._pages.clear()

    def _insert_entry[V](self, entries: OrderedDict[str, V], key: str, default: V) -> V:
        with self._lock:
            value = entries.setdefault(key, default)
            if len(entries) > _MAX_ENTRIES:
                entries.popitem(last=False)
            return value
