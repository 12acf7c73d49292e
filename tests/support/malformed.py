"""Hypothesis strategies that damage good input, for fuzzing its readers.

Hypothesis's own texts and numbers are mixed with lists of those that matter to Apportion's formats, which it would
seldom hit by chance.
"""

import copy

from hypothesis import strategies as st

_ODD_TEXTS = [
    *("", " ", "x", "default", "null", "unlimited", "NaN", "inf", "-inf", "0", "-0", "-1", "-2", "0.5", "1,5", "1_000"),
    *(
        "1e3",
        "1e-400",
        "1e308",
        "1e999",
        "9" * 19,
        "9" * 400,
        "9007199254740992",
        "100%",
        "1e13%",
        "500m",
        "8Pi",
        "1Ei",
    ),
    *("1h30m", "36500d", "1ms", "0001-01-01T00:00:00+23:00", "9999-12-31T23:59:59-23:00", "2026-01-01"),
    *("\0", "\x1b[2J", "a\nb", "\ud800", "\u0663", "\xb2", "\ufeff", "\U0001f600", "{}", "a=b", "a/b", "<<", "x" * 300),
]
_ODD_NUMBERS = [0, 1, -1, 2, 65, 0.001, 0.5, 1e-320, 1e18, 1e308, 2**31, 2**53, 2**63, 10**400, float("nan")]
_ODD_STRUCTURES = [None, True, False, [], {}, [None], [[]], [{}], {"": None}, {"name": []}]
_ODD_BYTES = [
    *(bytes([each]) for each in b"[]{}:,\"'#&*!|>%-?\\\t\r\n \0\xff9e."),
    *(b"&a ", b"*a", b"<<: ", b"!!str ", b"\n---\n", b"\\u", b"\xef\xbb\xbf", b"1e999", b"NaN", b"+Inf", b"\xff" * 4),
]

odd_scalars = st.one_of(
    st.sampled_from(_ODD_TEXTS), st.sampled_from(_ODD_NUMBERS), st.text(max_size=5) | st.integers() | st.floats()
)
_odd_values = odd_scalars | st.sampled_from(_ODD_STRUCTURES)


@st.composite
def edited(draw, document):
    """A copy with a few values replaced, removed, repeated or given another key."""
    root = [copy.deepcopy(document)]
    for _ in range(draw(st.sampled_from((1, 1, 1, 2, 4)))):
        fields = list(_fields(root))
        (container, key), (other, other_key) = (fields[draw(st.integers(0, len(fields) - 1))] for _ in range(2))
        how = draw(st.sampled_from(["replace"] * 6 + ["copy", "copy", "remove", "repeat"]))
        if how == "replace" or container is root:
            container[key] = copy.deepcopy(draw(_odd_values))
        elif how == "copy":
            container[key] = copy.deepcopy(other[other_key])
        elif how == "remove":
            del container[key]
        elif isinstance(container, list):
            container.append(copy.deepcopy(container[key]))
        else:
            container[draw(st.sampled_from([*_ODD_TEXTS, key.upper(), str(other_key)]))] = container.pop(key)
    return root[0]


def _fields(container):
    for key in container if isinstance(container, dict) else range(len(container)):
        yield container, key
        if isinstance(container[key], dict | list):
            yield from _fields(container[key])


@st.composite
def corrupted(draw, content):
    """The bytes with a few pieces put in, overwritten or cut out."""
    for _ in range(draw(st.integers(1, 3))):
        at, piece = draw(st.integers(0, len(content))), draw(st.sampled_from(_ODD_BYTES) | st.binary(max_size=1))
        cut = draw(st.sampled_from((0, 0, len(piece), len(piece), 5, 200)))
        content = content[:at] + piece + content[at + cut :]
    return content
