"""Identify the person who makes a decision."""

import os
import pwd

from carpool_core.errors import CarpoolError
from carpool_core.identity.audit_events import Attribution
from carpool_datasite.study_store import Decision

MAX_NAME_LENGTH = 200
MAX_COMMENT_LENGTH = 1000


def build_attribution(by: str = "", comment: str = "") -> Attribution:
    """Return an attribution to this process's user. Raise CarpoolError if `by` or `comment` is too long."""
    for label, text, max_length in (("name", by, MAX_NAME_LENGTH), ("comment", comment, MAX_COMMENT_LENGTH)):
        if len(text) > max_length:
            raise CarpoolError(f"The {label} is longer than {max_length} characters", "Shorten it")
    return Attribution(user=_get_user_name(), by=by.strip(), comment=comment.strip())


def describe_attribution(decision: Decision | None) -> tuple[str, str]:
    """Return who made `decision` and their comment. Either is empty if it is not recorded."""
    if decision and decision.attribution:
        return decision.attribution.author, decision.attribution.comment
    is_automatic = (
        decision and decision.verdict == "approved" and decision.grant and decision.grant.approver == "policy"
    )
    return "the policy" if is_automatic else "", ""


def _get_user_name() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name  # `getpass.getuser` would trust $USER
    except KeyError:  # a container's user may have no name
        return f"uid {os.getuid()}"
