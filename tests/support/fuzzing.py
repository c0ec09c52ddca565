"""Strategies for input that is nearly right, which gets further into a parser than noise does."""

from copy import deepcopy

from hypothesis import strategies as st

_EDGES = [None, True, False, 0, 1, -1, 2, 2**31, 2**63, -(2**63), 0.5, 1e308, "", "a", "1", "\0", [], {}, [[]], [None]]
_SCALARS = st.none() | st.booleans() | st.integers(-3, 9) | st.floats(allow_nan=False, allow_infinity=False) | st.text()
JSON = st.recursive(_SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=6)


def texts(*words, max_size=10):
    """Runs of a grammar's words, with stray characters among them."""
    word = st.sampled_from(words)
    return st.lists(word | word.map(str.upper) | st.characters(codec="utf-8"), max_size=max_size).map("".join)


@st.composite
def damaged(draw, whole):
    """Bytes or text from the strategy `whole`, with up to three stretches cut, repeated or replaced."""
    data = draw(whole)
    noise = st.binary(max_size=3) if isinstance(data, bytes) else st.text(max_size=3)
    for _ in range(draw(st.integers(0, 3))):
        start = draw(st.integers(0, len(data)))
        end = start + draw(st.sampled_from([0, 1, 1, 2, 8, len(data)]))
        data = data[:start] + draw(noise | st.just(data[start:end] * 2)) + data[end:]
    return data


@st.composite
def altered(draw, document, names=()):
    """A JSON document with one or two values removed or replaced. Its top level may also gain any of `names`."""
    root = [deepcopy(document)]
    for _ in range(draw(st.integers(1, 2))):
        added = [(root[0], name) for name in names] if isinstance(root[0], dict) else []
        holder, key = draw(st.sampled_from([*reversed(list(_places(root))), *added]))
        holder[key] = deepcopy(draw(st.sampled_from(_EDGES) | JSON))
        if holder is not root and draw(st.integers(0, 4)) == 4:
            del holder[key]
    return root[0]


def cuts(whole):
    """`whole` in pieces, some of them empty."""
    places = st.lists(st.integers(0, len(whole)), max_size=6).map(sorted)
    return places.map(lambda at: [whole[start:end] for start, end in zip([0, *at], [*at, None], strict=True)])


def _places(holder):
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        yield holder, key
        if isinstance(value, dict | list):
            yield from _places(value)
