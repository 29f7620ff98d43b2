from datetime import date

import numpy as np
import pytest

from carpool_core.common.time import DAY
from carpool_core.errors import CarpoolError
from carpool_core.forecasting.holiday_calendar import check_holidays, describe_holidays, find_holidays, resolve_holidays


@pytest.mark.parametrize(
    ("setting", "timezone", "expected"),
    [
        (None, "Europe/Lisbon", "PT"),
        (None, "Europe/Berlin", "DE"),
        (None, "UTC", None),
        (None, None, None),
        ("none", "Europe/Lisbon", None),
        ("AU-VIC", "Europe/Lisbon", "AU-VIC"),
    ],
)
def test_calendar_defaults_to_the_country_of_the_time_zone(setting, timezone, expected):
    assert resolve_holidays(setting, timezone) == expected
    assert (expected or "no public holidays") in describe_holidays(setting, timezone)


def test_subdivision_adds_its_own_holidays():
    melbourne_cup = (date(2023, 11, 7) - date(1970, 1, 1)).days
    times = np.array([melbourne_cup * DAY])
    assert melbourne_cup in find_holidays(check_holidays(" au-vic"), times)
    assert melbourne_cup not in find_holidays("AU", times)


@pytest.mark.parametrize(("setting", "remedy"), [("Portugal", "ISO 3166"), ("", "ISO 3166"), ("AU-X", "AU-VIC")])
def test_unknown_calendar_is_refused_with_a_remedy(setting, remedy):
    with pytest.raises(CarpoolError) as error_info:
        check_holidays(setting)
    assert remedy in error_info.value.remedy
