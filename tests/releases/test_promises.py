"""A program written against any release still works: its calls bind, and attributes keep types."""

import json

import pytest

from tests.files.models import MODELS
from tests.releases.describe import FOLDER, attributes, names

RELEASES = {path.stem: json.loads(path.read_text()) for path in sorted(FOLDER.glob("*.json"))}


def accepts(now, then):
    """Whether every call of the old parameters means the same. New ones are optional keywords."""
    if isinstance(then, str) or isinstance(now, str):
        return now == then
    # "auto" is a choice of ours, which may improve, and so may take the place of a default.
    now = [[*p[:2], "'robust'"] if p[::2] == ["scaling", "'auto'"] else p for p in now]
    added = [parameter for parameter in now if parameter not in then]
    kept = [parameter for parameter in now if parameter in then]
    return kept == then and all(kind == "KEYWORD_ONLY" and default for _, kind, default in added)


@pytest.mark.parametrize("release", RELEASES)
def test_released_names_accept_the_same_calls(release):
    now = dict(names())
    released = {name: entry for name, entry in RELEASES[release].items() if name not in MODELS}
    assert len(released) > 100
    assert [name for name in released if not accepts(now.get(name, "gone"), released[name])] == []


@pytest.mark.parametrize(
    "name", [name for name in MODELS if any(name in r for r in RELEASES.values())]
)
def test_released_attributes_keep_their_types(name):
    now = attributes(MODELS[name]())
    pinned = [release[name] for release in RELEASES.values() if name in release]
    for then in pinned:
        assert {attribute: now.get(attribute) for attribute in then} == then


X, ALPHA = ["X", "POSITIONAL_OR_KEYWORD", None], ["alpha", "KEYWORD_ONLY", "1"]


@pytest.mark.parametrize(
    ("now", "is_accepted"),
    [
        ([X, ["groups", "KEYWORD_ONLY", "None"], ALPHA], True),
        ([X, ["groups", "KEYWORD_ONLY", None], ALPHA], False),
        ([X, ["groups", "POSITIONAL_OR_KEYWORD", "None"], ALPHA], False),
        ([X, ["alpha", "KEYWORD_ONLY", "2"]], False),
        ([X], False),
        ("property", False),
    ],
)
def test_the_comparison_tells_an_addition_from_a_break(now, is_accepted):
    assert accepts(now, [X, ALPHA]) == is_accepted
