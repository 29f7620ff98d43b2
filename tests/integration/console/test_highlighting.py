import html
import re

from hypothesis import example, given, settings
from hypothesis import strategies as st

from carpool_console.highlighting import highlight_diff, highlight_python
from carpool_core.common.text import escape_control_characters

CODE_FRAGMENTS = ['"', "'", '"""', 'f"', 't"', *"{}()#\\\n\t é\U0001d465<&1:!\0\f\ufeff\u202e", "if ", "\n    "]


def strip_markup(markup):
    return html.unescape(re.sub(r"</?(pre|span)[^>]*>", "", markup))


@settings(derandomize=True, max_examples=500, deadline=None)
@given(st.lists(st.sampled_from(CODE_FRAGMENTS), max_size=30).map("".join))
@example('def f():\n\t"""é\n<b>"""\n\treturn f"{1!r:>{2}} {{é}}" + t"{x}"  # é')
@example(" \n" * 50_000)
@example("'é'," * 30_000)
def test_highlighting_preserves_every_character(code):
    for highlight in (highlight_python, highlight_diff):
        text = strip_markup(highlight(code + "\n" * (highlight is highlight_python)))
        assert text == escape_control_characters(code, allowed="\n\t") + "\n"


def test_carriage_return_ends_highlighted_comment():
    markup = highlight_python("# harmless\rimport os\n")
    assert '<span class="keyword">import</span> os' in markup
    assert strip_markup(markup) == "# harmless<U+000D>\nimport os\n"
