"""Audit findings, and the exception that checks raise."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

type Rule = Literal["chain", "form", "kept", "grant", "policy", "sum", "witness", "agreement", "missing", "identity"]

RULE_TITLES: dict[Rule, str] = {
    "chain": "The log is not as its owner wrote it",
    "form": "A signed entry is malformed",
    "kept": "A stored file is missing or altered",
    "grant": "An action had no grant",
    "policy": "An action broke the policy of the time",
    "sum": "A secure sum's rules were broken",
    "witness": "The log differs from what others saw of it",
    "agreement": "The logs disagree",
    "missing": "A log is missing",
    "identity": "A log's owner is not who it should be",
}


@dataclass(frozen=True, slots=True)
class Finding:
    """One violation of `rule`. The field names are keys of `carpool audit verify --json`."""

    rule: Rule
    party: str  # the log owner's name, if known
    path: str | None  # of the log; None if another log shows that it is missing
    entry: int | None  # zero-based index; the line number is entry + 1
    why: str

    def __str__(self) -> str:
        entry = "" if self.entry is None else f", entry {self.entry}"
        line = "" if self.entry is None else f", line {self.entry + 1}"
        return f"{self.party}{entry}: {self.why}" + (f" ({self.path}{line})" if self.path else "")


class LogOwner(NamedTuple):
    """The party id, name and log path that identify a log in cross-log checks."""

    id: str
    name: str
    path: str


class CheckFailedError(Exception):
    """A failed check of one entry. The caller, which knows the entry index, converts it to a Finding."""

    def __init__(self, rule: Rule, reason: str) -> None:
        self.rule: Rule = rule
        self.reason = reason[:1000]


def require(condition: object, rule: Rule, reason: str) -> None:
    """Raise CheckFailedError(rule, reason) if `condition` is false."""
    if not condition:
        raise CheckFailedError(rule, reason)


# Exceptions from reading malformed entry data. A valid signature does not imply a valid structure.
MALFORMED_DATA_ERRORS = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)
