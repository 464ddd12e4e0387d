"""Whether the program looks for NaN itself. A test on a Python number shows only in its source."""

from __future__ import annotations

import functools
import linecache
import re

from torchsan.core.sites import Site
from torchsan.engine import remaining
from torchsan.findings import Place

NEAR_LINES = 3
LINES_TO_A_STOP = 12

_STOP = re.compile(r"\b(raise|assert)\b|\b(exit|quit)\(")
_SELF_COMPARISON = r"(?<![.\w])(?P<name>\w+) [!=]= (?P=name)\b(?![.(\[])"
_ANY_TEST = re.compile(rf"is(nan|finite|inf)\b|nan(_to_num|mean|sum|median)|{_SELF_COMPARISON}")
_TEST_OUTSIDE_TORCH = re.compile(
    r"\b(math|np|numpy|pd|pandas)\.(isn|isfinite|isinf|nan[a-z_]|notn|ma\.)"
    r"|\.(dropna|fillna|isna)\("
    rf"|(?<![.\w])is(nan|finite)\(|{_SELF_COMPARISON}"
)


def tests_for_nan(site: Site) -> bool:
    return _mentions(_ANY_TEST, site)


def tests_outside_torch(site: Site) -> bool:
    return _mentions(_TEST_OUTSIDE_TORCH, site)


def may_test_later(site: Site) -> bool:
    """As `tests_outside_torch`, but not counting code that has had its turn, as data cleaning has."""
    own = [place for place in site.stack if not place.library]
    return any(
        _remainder_tests(file, frozenset(place.line for place in own if place.file == file))
        for file in {place.file for place in own}
        if _file_mentions(_TEST_OUTSIDE_TORCH, file)
    )


@functools.lru_cache(maxsize=256)
def _remainder_tests(file: str, running: frozenset[int]) -> bool:
    return _is_in(_TEST_OUTSIDE_TORCH, remaining.lines_of(file, running))


def gave_up_after(noticed: Site, ending: BaseException) -> bool:
    """Whether the program ended just below the line at which it met a non-finite value."""
    failed, tested = Site.of_traceback(ending.__traceback__).location, noticed.location
    if not (failed and tested and failed.file == tested.file):
        return False
    return 0 <= failed.line - tested.line <= (LINES_TO_A_STOP if stops(failed) else NEAR_LINES)


def stops(place: Place) -> bool:
    """Whether the line is there to end the program."""
    return bool(_STOP.search(place.source or ""))


def _mentions(pattern: re.Pattern[str], site: Site) -> bool:
    return any(_file_mentions(pattern, place.file) for place in site.stack if not place.library)


@functools.lru_cache(maxsize=256)
def _file_mentions(pattern: re.Pattern[str], file: str) -> bool:
    return _is_in(pattern, linecache.getlines(file))


def _is_in(pattern: re.Pattern[str], lines: list[str]) -> bool:
    return any(pattern.search(line.partition("#")[0]) for line in lines)
