"""What the review tells an owner, and who is recorded as deciding."""

import json
import os
import pwd
from datetime import datetime

import pytest

from carpool_auditor.cross_checks.verifier import verify_logs
from carpool_core.errors import CarpoolError
from carpool_datasite.approval import decisions
from carpool_datasite.approval.review import build_review
from tests.integration.console.browser_helpers import receive_request
from tests.support.commands import run_cli
from tests.support.federation import SITE_NAMES, build_fast_draft, edit_policy, read_log_entries


def get_answers(federation, **changes):
    site = federation.sites[0]
    review = build_review(site, receive_request(federation, site, **changes))
    return {item.question: item.answer for item in review.points}


def test_review_states_what_becomes_known(federation):
    site, small_cohorts = federation.sites[0], {"strategy": "representative", "cohort_size": 3}
    answers = get_answers(federation, selection=small_cohorts, training={"rounds": 1})
    assert "snapped to 2 km" in answers["What leaves"]
    assert "can pass what it sees, the private copy" in answers["What leaves"]
    assert "weights that orchestrator supplies" in answers["What runs"]
    assert "up to 1 round," in answers["For how long"]
    assert "would spend one release" in answers["What protects drivers"]
    assert "pooled validation error" in answers["The orchestrator sees"]
    assert "snapped" not in get_answers(federation, selection={"strategy": "representative"})["What leaves"]

    edit_policy(site, "clusters = true", "clusters = false")
    edit_policy(site, "errors = true", "errors = false")
    edit_policy(site, "epsilon = 4 ", "epsilon = inf ")
    edit_policy(site, '# sensors = ["a", "b"]', f'sensors = ["{site.store.get_sensor_ids("flow")[0]}"]')
    answers = get_answers(federation, selection=small_cohorts)
    assert "snapped" not in answers["What leaves"]
    assert "can pass what it sees, your true readings" in answers["What leaves"]
    assert answers["The orchestrator sees"].startswith("No error")
    assert "offers 1 of its 2 sensors" in answers["On which data"]


def test_review_names_why_request_cannot_run(federation):
    site, data = federation.sites[0], build_fast_draft(federation.table, federation.partition).spec.data.model_dump()
    dates = {"start": None, "end": None, "test_from": datetime.max}
    for changes, expected in [
        ({"dataset": "other"}, "no dataset called other"),
        ({"measure": "speed", "unit": "mph"}, "holds flow, and the study needs speed"),
        ({"interval_minutes": 7}, "cannot be turned into"),
        (dates | {"validation_from": datetime.min}, "training period"),
    ]:
        assert expected in build_review(site, receive_request(federation, site, data=data | changes)).problem
    assert build_review(site, receive_request(federation, site)).problem is None


def test_remedy_for_untrusted_site_is_its_card(federation):
    site = federation.sites[0]
    review = build_review(site, receive_request(federation, site, sites=SITE_NAMES[:5]))
    assert review.remedy == "trust the card of elm (`carpool trust CARD`)"


def test_existing_grant_is_not_shown_as_violating_custom_code_rule(federation):
    site = federation.sites[0]
    store = receive_request(federation, site)
    decisions.approve_study(site, store.digest)
    edit_policy(site, "custom = true", "custom = false")
    assert build_review(site, store).allowed


def test_decisions_record_user_name_and_comment(federation, monkeypatch):
    site, user = federation.sites[0], pwd.getpwuid(os.getuid()).pw_name
    monkeypatch.setenv("USER", "someone-else")
    receive_request(federation, site)
    with pytest.raises(CarpoolError, match="comment is longer"):
        decisions.approve_study(site, "trial", comment="x" * 1001)
    run_cli("site", "deny", "trial", "--by", "Legal", "--comment", "no contract", home=site.root)
    run_cli("site", "approve", "trial", "--by", "Operations", "--comment", "signed\x1b[2J", home=site.root)

    assert [entry["data"]["attribution"] for entry in read_log_entries(site, "denied", "granted")] == [
        {"user": user, "by": "Legal", "comment": "no contract"},
        {"user": user, "by": "Operations", "comment": "signed\x1b[2J"},
    ]
    for arguments in (("requests", "--all"), ("review", "trial")):
        output = run_cli("site", *arguments, home=site.root).stdout
        assert f"Operations (user {user})" in output
        assert "signed<U+001B>[2J" in output
    (row,) = json.loads(run_cli("site", "requests", "--all", "--json", home=site.root).stdout)
    assert (row["user"], row["by"]) == (user, "Operations")
    assert verify_logs(site.root).findings == []
