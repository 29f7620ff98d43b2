from datetime import UTC, date, datetime

import pytest

from carpool_core.study.spec import SearchSpace, StudySpec
from carpool_core.study.toml_reader import ConfigValidationError
from carpool_policy.agreements import AGREEMENTS, render_agreement
from carpool_policy.context import RULES_VERSION, AggregationParameters, DataScope, PolicyContext
from carpool_policy.description import describe_logged_policy, describe_policy
from carpool_policy.evaluator import TrustedParty, evaluate_policy
from carpool_policy.schema import Policy, parse_policy

TRUSTED_PARTIES = {
    "h": TrustedParty("hub", "orchestrator"),
    "b": TrustedParty("birch", "site"),
    "c": TrustedParty("cedar", "site"),
    "e": TrustedParty("elm", "site"),
}
POLICY = parse_policy(render_agreement("city-consortium", "Alder Ltd", {}), "")
SPEC = StudySpec(
    name="trial",
    orchestrator="hub",
    purpose="Traffic Forecasting",
    sites=("alder", "birch", "cedar"),
    expires=date(2030, 6, 1),
    data={
        "dataset": "flow",
        "measure": "flow",
        "unit": "vehicles",
        "interval_minutes": 15,
        "horizon": 4,
        "validation_from": datetime(2029, 11, 1),
        "test_from": datetime(2029, 12, 1),
    },
)
CONTEXT = PolicyContext(
    time=datetime(2030, 1, 31, tzinfo=UTC),
    use="study",
    site="alder",
    orchestrator="h",
    code="a" * 64,
    confined=True,
    roster=("b", "c"),
    scope=DataScope(dataset="flow", first_day=date(2029, 1, 31), last_day=date(2029, 12, 31), sensors=("x", "y")),
    sum=AggregationParameters(threshold=3, share=0.5, number=10),
    released=("errors", "clusters"),
    grid=(2, 4),
    worker=(60, 4096),
)


def get_violated_rules(policy=POLICY, spec=SPEC, **context_fields):
    return [
        violation.rule
        for violation in evaluate_policy(policy, spec, CONTEXT.replace(**context_fields), TRUSTED_PARTIES)
    ]


def with_setting(key, value, policy=POLICY):
    section, name = key.split(".")
    fields = policy.model_dump()
    fields[section][name] = value
    return Policy.model_validate(fields)


RULES = [  # (key, strictest value that allows CONTEXT, value that forbids it)
    ("terms.purposes", ["traffic forecasting"], ["research"]),
    ("terms.until", date(2030, 6, 1), date(2030, 5, 31)),
    ("partners.orchestrators", ["hub"], ["other"]),
    ("partners.sites", ["birch", "cedar"], ["birch", "elm"]),
    ("data.datasets", ["flow"], []),
    ("data.first_day", date(2029, 1, 31), date(2029, 2, 1)),
    ("data.last_day", date(2029, 12, 31), date(2029, 12, 30)),
    ("data.sensors", ["x", "y"], ["x"]),
    ("data.keep_days", 365, 364),
    ("rounds.largest_share", 0.5, 0.49),
    ("rounds.most_sums", 10, 9),
    ("worker.cpu_seconds", 60, 59),
    ("worker.memory_mb", 4096, 4095),
    ("release.errors", True, False),
    ("release.clusters", True, False),
    ("release.grid_km", 2, 2.1),
    ("release.profile_levels", 4, 3),
]


@pytest.mark.parametrize(("key", "allowed_value", "violating_value"), RULES)
def test_each_rule_is_enforced_at_its_boundary(key, allowed_value, violating_value):
    assert get_violated_rules(with_setting(key, allowed_value)) == []
    assert get_violated_rules(with_setting(key, violating_value)) == [key]


def test_all_violations_are_returned():
    policy = POLICY
    for key, _, violating_value in RULES:
        policy = with_setting(key, violating_value, policy)
    assert sorted(get_violated_rules(policy)) == sorted(key for key, *_ in RULES)


@pytest.mark.parametrize(
    ("context_fields", "rule"),
    [
        ({"orchestrator": "b"}, "partners.orchestrators"),
        ({"orchestrator": "unknown"}, "partners.orchestrators"),
        ({"roster": ("b", "c", "unknown")}, "partners.sites"),
        ({"roster": ("b", "c", "h")}, "partners.sites"),
        ({"roster": ("b", "c", "e")}, "study.sites"),
        ({"site": "fir"}, "study.sites"),
        ({"time": datetime(2030, 6, 2, tzinfo=UTC)}, "study.expires"),
        ({"approver": "policy"}, "code.approved"),
        ({"approver": "policy", "renewal": True}, "code.approved"),
        ({"confined": False}, "code.sandbox"),
        ({"released": ("model",)}, "release.model"),
        ({"sum": AggregationParameters(threshold=2, share=0.5, number=1)}, "rounds.smallest_cohort"),
    ],
)
def test_default_agreement_rejects_disallowed_context(context_fields, rule):
    assert get_violated_rules(**context_fields) == [rule]


def test_request_is_checked_against_planned_sums_and_sites():
    assert get_violated_rules(with_setting("rounds.most_sums", SPEC.planned_sum_count - 1), use="request") == [
        "rounds.most_sums"
    ]
    assert get_violated_rules(spec=SPEC.replace(sites=("alder", "birch", "cedar", "fir")), use="request") == [
        "partners.sites"
    ]
    assert get_violated_rules(with_setting("rounds.smallest_cohort", 4), use="request", sum=None) == [
        "rounds.smallest_cohort"
    ]


REQUEST_FIELDS = {"use": "request", "rules": RULES_VERSION, "shipped": True, "weights": "seed"}


@pytest.mark.parametrize(
    ("context_fields", "spec_fields", "is_custom"),
    [
        ({}, {}, False),
        ({"shipped": False}, {}, True),
        ({"weights": "other"}, {}, True),
        ({"weights": "study"}, {"start_from": "b" * 64}, False),
        ({"weights": "seed"}, {"start_from": "b" * 64}, True),
        ({}, {"training": SPEC.training.model_copy(update={"local_steps": 2, "batch_size": 128})}, False),
        ({}, {"training": SPEC.training.model_copy(update={"local_steps": 5, "batch_size": 51})}, True),
        ({}, {"ranges": SearchSpace(local_steps=(4, 20), batch_size=(64, 256))}, False),
        ({}, {"ranges": SearchSpace(local_steps=(3, 20), batch_size=(64, 256))}, True),
        ({}, {"ranges": SearchSpace(batch_size=(1, 256))}, True),
    ],
)
def test_custom_code_rule_applies_only_to_new_requests(context_fields, spec_fields, is_custom):
    spec, fields = SPEC.replace(**spec_fields), REQUEST_FIELDS | context_fields
    assert get_violated_rules(spec=spec, **fields) == ["code.custom"] * is_custom
    assert get_violated_rules(with_setting("code.custom", True), spec, **fields) == []
    for exemption in ({"rules": 1}, {"use": "study"}, {"use": "forecast"}):
        assert get_violated_rules(spec=spec, **fields | exemption) == []


def test_listed_digest_allows_code_but_not_its_weights():
    policy, fields = with_setting("code.approved", [CONTEXT.code]), REQUEST_FIELDS | {"shipped": False}
    assert get_violated_rules(policy, **fields) == []
    assert get_violated_rules(policy, **fields | {"weights": "other"}) == ["code.custom"]


def test_local_forecasts_are_allowed_after_expiry_until_terms_end():
    future_fields = {"use": "forecast", "time": datetime(2031, 1, 1, tzinfo=UTC), "orchestrator": "gone"}
    assert get_violated_rules(**future_fields) == get_violated_rules(**future_fields | {"use": "finish"}) == []
    assert get_violated_rules(with_setting("terms.until", date(2030, 12, 31)), **future_fields) == ["terms.until"]


def test_validation_errors_name_their_keys():
    text = render_agreement("strict", "Alder Ltd", {}).decode()
    for old, new in [
        ("smallest_cohort = 4", "smallest_cohort = 2"),
        ("model = false", 'model = "no"'),
        ("most_sums", "most_sum"),
        ("[worker]", "[workers]"),
        ("legal_basis", "# legal_basis"),
        ('datasets = "all"', 'datasets = "flow"'),
    ]:
        text = text.replace(old, new)
    with pytest.raises(ConfigValidationError) as raised:
        parse_policy(text.encode(), "policy.toml")
    assert sorted(message.partition(":")[0] for message in raised.value.errors) == [
        "data.datasets",
        "release.model",
        "rounds.most_sum",
        "rounds.smallest_cohort",
        "terms.legal_basis",
        "workers",
    ]


@pytest.mark.parametrize("content", [b"", b"\xff\xfe", b"a = " + b"[" * 100_000, b"version = 2"])
def test_malformed_policy_is_rejected(content):
    with pytest.raises(ConfigValidationError):
        parse_policy(content, "policy.toml")


@pytest.mark.parametrize("name", AGREEMENTS)
def test_agreements_escape_controller_and_set_no_retention(name):
    controller = 'A "B"\n[release]\nmodel = true'
    content = render_agreement(name, controller, {"sites": ["birch"], "orchestrators": ["hub"]})
    policy = parse_policy(b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n"), name)

    assert (policy.terms.controller, policy.data.keep_days) == (controller, None)
    assert policy.release.model is policy.code.custom is (name == "research")
    assert (policy.privacy.epsilon, policy.privacy.total_epsilon) == ((1, 2) if name == "strict" else (4, 8))
    assert policy.partners.sites == (("birch",) if name == "strict" else "pinned")
    assert describe_policy(policy).keys() == Policy.model_fields.keys() - {"version"}


def test_released_policy_is_described_without_later_rules():
    fields = POLICY.model_dump(mode="json")
    assert describe_logged_policy(Policy.model_validate(fields)) == describe_policy(POLICY)
    del fields["privacy"], fields["code"]["custom"]
    description = describe_logged_policy(Policy.model_validate(fields))
    assert "privacy" not in description
    assert description["code"] == "Every study needs a person's approval."
