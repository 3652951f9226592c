"""Results are named by declared versions, so a change that moves numbers must raise one."""

import json

import golden
import pytest

PINNED = json.loads(golden.FILE.read_text())
CASES = golden.cases()


def test_every_built_in_is_pinned_at_its_version():
    versions = {case: golden.version_of(case) for case in CASES}
    assert versions == {case: entry["version"] for case, entry in PINNED.items()}, "Run: make golden"


def test_the_numbers_were_checked_on_this_code():
    """Otherwise the code counts as edited, and its runs no longer share a name with the shipped ones."""
    assert golden.declarations() == json.loads(golden.VERSIONS.read_text()), "Run: make golden"


@pytest.mark.parametrize("case", CASES)
def test_the_numbers_have_not_moved(case):
    numbers = CASES[case]()
    pinned = PINNED[case]["numbers"]
    assert golden.agree(case, numbers, pinned), f"{numbers} is not {pinned}. If meant, raise the version."
