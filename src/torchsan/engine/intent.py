"""Whether the program looks for NaN itself. A test on a Python number shows only in its source."""

from __future__ import annotations

import functools
import linecache
import re

from torchsan.engine.sites import Site

_SELF_COMPARISON = r"(?<![.\w])(?P<name>\w+) [!=]= (?P=name)\b(?![.(\[])"
_ANY_TEST = re.compile(rf"is(nan|finite|inf)\b|nan_to_num|{_SELF_COMPARISON}")
_TEST_OUTSIDE_TORCH = re.compile(
    r"\b(math|np|numpy|pd|pandas)\.(isn|isfinite|isinf|nan[a-z_]|notn|ma\.)"
    r"|\.(dropna|fillna|isna)\("
    rf"|from (math|numpy) import .*is(nan|finite)|{_SELF_COMPARISON}"
)


def tests_for_nan(site: Site) -> bool:
    return _mentions(_ANY_TEST, site)


def tests_outside_torch(site: Site) -> bool:
    return _mentions(_TEST_OUTSIDE_TORCH, site)


def _mentions(pattern: re.Pattern[str], site: Site) -> bool:
    return any(_file_mentions(pattern, place.file) for place in site.stack if not place.library)


@functools.lru_cache(maxsize=256)
def _file_mentions(pattern: re.Pattern[str], file: str) -> bool:
    return any(pattern.search(line.partition("#")[0]) for line in linecache.getlines(file))
