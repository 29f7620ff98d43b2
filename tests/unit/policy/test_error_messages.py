import pytest

from carpool_core.study.toml_reader import ConfigValidationError
from carpool_policy.agreements import render_agreement
from carpool_policy.schema import parse_policy

POLICY_TEXT = render_agreement("city-consortium", "Alder Ltd", {}).decode()


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("smallest_cohort = 3", "smallest_cohort = 2", "rounds.smallest_cohort: it must be at least 3 (line {})"),
        ("most_sums = 5000", 'most_sums = "9"', "rounds.most_sums: write a whole number, without quotes (line {})"),
        ("most_sums", "most_sum", "rounds.most_sum: unknown key, perhaps most_sums under [rounds] (line {})"),
        ("most_sums", "epsilon", "rounds.epsilon: unknown key, perhaps epsilon under [privacy] (line {})"),
        ("[worker]", "[workers]", "workers: unknown key, perhaps worker (line {})"),
        ("model = false", 'model = "no"', "release.model: write true or false, without quotes (line {})"),
        ("# until = 2030-12-31", 'until = "May"', "terms.until: write a date such as 2030-12-31 (line {})"),
        ("approved = []", 'approved = ["abc"]', "code.approved: write the SHA-256 digest"),
        ('["traffic forecasting"]', '"traffic"', "terms.purposes: write a list in square brackets"),
        ("memory_mb = 4096", "memory_mb = 2000000", "worker.memory_mb: it must be at most 1,000,000 (line {})"),
        ("model = false", "model = False", "line {}: the value cannot be read"),
        ("0.75", "0,75", "line {}: there is text after the value"),
        ('"legitimate interests"', '"legitimate interests', "line {}: a closing quote is missing"),
    ],
)
def test_error_has_plain_message_and_line_number(old, new, expected, newline):
    line_number = POLICY_TEXT[: POLICY_TEXT.index(old)].count("\n") + 1
    with pytest.raises(ConfigValidationError) as raised:
        parse_policy(POLICY_TEXT.replace(old, new, 1).replace("\n", newline).encode("utf-8-sig"), "policy.toml")
    (message,) = raised.value.errors
    assert message.startswith(expected.format(line_number))
