"""Hypothesis strategies that mutate valid input, which reaches deeper into a parser than random bytes."""

from hypothesis import strategies as st

arbitrary_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats()
    | st.text(max_size=8)
    | st.binary(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=4,
)


@st.composite
def mutate_bytes(draw, content):
    """Draw a copy of `content` with one span of bytes inserted, replaced or removed."""
    # The draws do not depend on len(content), which varies between runs for a ciphertext.
    start = draw(st.integers(0, 200) | st.integers(0, 2**16)) % (len(content) + 1)
    inserted = draw(st.binary(max_size=8))
    removed_count = draw(st.sampled_from([len(inserted), len(inserted), 0, 1, 2**30]))
    return content[:start] + inserted + content[start + removed_count :]


@st.composite
def mutate_one_value(draw, value):
    """Draw a copy of the nested `value` with one element replaced, removed or duplicated."""
    if isinstance(value, dict) and value:
        key = draw(st.sampled_from(list(value)))
        if draw(st.integers(0, 5)) == 5:
            return {name: item for name, item in value.items() if name != key}
        return value | {key: draw(mutate_one_value(value[key]))}
    if isinstance(value, tuple) and value:
        index = draw(st.integers(0, len(value) - 1))
        replacement = st.tuples(mutate_one_value(value[index])) | st.sampled_from([(), (value[index],) * 2])
        return value[:index] + draw(replacement) + value[index + 1 :]
    if isinstance(value, bytes):
        return draw(mutate_bytes(value) | st.just(bytes(len(value))) | arbitrary_values)
    return draw(st.integers(0, 9) | arbitrary_values)
