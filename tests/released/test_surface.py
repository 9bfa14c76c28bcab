"""Names, arguments, defaults, torch schemas and flags of the release: today's code may only add to them."""

import json

import pytest
from released.surface import breaks, signature


def test_the_surface_has_only_grown(in_release, today):
    released, current = (json.loads(run("surface.py")) for run in (in_release, today))
    one_of_each = {"wootz.rope", "wootz.llm.Sequence.feed", "torch.ops.wootz.linear.packed", "wootz generate"}
    assert all(released[name] for name in one_of_each)
    assert list(breaks(released, current)) == []


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, y=1, z=3, *, added=4, eps=2: None, []),
        (lambda x, y=1, *, eps=2, **others: None, []),
        (lambda x=0, y=1, *, eps=2: None, []),
        (lambda x, y=1: None, ["f: eps is gone or has changed"]),
        (lambda x, y=1, *, eps=3: None, ["f: eps is gone or has changed"]),
        (lambda x, y, *, eps=2: None, ["f: y is gone or has changed"]),
        (lambda x, /, y=1, *, eps=2: None, ["f: x is gone or has changed"]),
        (lambda x, z=3, y=1, *, eps=2: None, ["f: the order has changed"]),
        (lambda x, y=1, *, eps=2, z: None, ["f: z is new and has no default"]),
        (None, ["f is gone"]),
    ],
)
def test_what_counts_as_a_break(function, expected):
    released = {"f": signature(lambda x, y=1, *, eps=2: None)}
    assert list(breaks(released, {"f": signature(function)} if function else {})) == expected
