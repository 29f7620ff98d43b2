from functools import cached_property
from typing import Literal

import pytest

from carpool_core.common.serialization import FrozenModel, check_name
from carpool_core.errors import CarpoolError


class SampleModel(FrozenModel):
    version: Literal[1] = 1
    number: int

    @cached_property
    def double(self):
        return 2 * self.number


def test_replace_discards_cached_properties():
    original = SampleModel(number=1)
    assert (original.double, original.replace(number=5).double, original.double) == (2, 10, 2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"version": 2, "new": 1}', "later carpool"),
        ('{"version": "x", "number": 1}', "damaged"),
        ('{"numb', "damaged"),
        ('{"number": 1, "\\u001b[2J\\n": 1}', r"<U\+001B>\[2J<U\+000A>: unknown key"),
    ],
)
def test_load_error_reports_cause_on_one_line(tmp_path, content, message):
    (path := tmp_path / "count.json").write_text(content)
    with pytest.raises(CarpoolError, match=message):
        SampleModel.load(path)


@pytest.mark.parametrize("name", ["", "..", "-x", "a/b", "a b", "a\n", "\u0430nn", "a" * 64])
def test_check_name_rejects_unsafe_paths_and_homoglyphs(name):
    with pytest.raises(CarpoolError, match="cannot name"):
        check_name(name, "a party")
