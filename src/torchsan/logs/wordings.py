"""The table of known messages (each family's `wordings.toml`), and the search for them.

A wording is a message as its library prints it, with `{fields}` for the parts that vary and `{}`
for a stretch to pass over. It still matches when its lines were wrapped or quoted, or when its
quotation marks were changed or lost.
"""

import functools
import re
import string
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from torchsan import families
from torchsan.findings import Phase, Severity
from torchsan.logs.dtypes import python_dtype
from torchsan.logs.text import Window, line_start

NUMBERS = ("value", "bound", "last", "dim")

_NAME = r"(?<![\w:.])[A-Za-z_][\w:.]{0,80}(?<![:.])"
_DTYPE = (
    r"(?:at::|c10::|torch\.(?:cuda\.)?|CPU|CUDA)?"
    r"(?:[Bb]ool|Byte|Char|Short|Long|Half|[Dd]ouble|(?:un)?signed char|Complex[A-Z][a-z]{2,6}"
    r"|(?:[Bb]?[Ff]loat|Q?[Uu]?[Ii]nt|complex)(?:\d\w{0,12})?)(?:Tensor|Type)?\b"
)
_FIELDS = {
    **dict.fromkeys(NUMBERS, r"(?<![\d-])-?\d{1,20}+"),
    "op": _NAME,
    "backend": r"[A-Za-z]\w{0,30}+",
    "dtype": _DTYPE,
    "other_dtype": _DTYPE,
    **dict.fromkeys(
        ("shape", "other_shape"),
        r"(?:torch\.Size\()?[\[(](?:-?\d{1,20}(?:,\s{0,40})?){0,12}[\])]\)?",
    ),
    **dict.fromkeys(("device", "other_device"), r"[a-z]\w{1,20}+(?::\d{1,3})?"),
    "type": r"[A-Z]\w{0,30}+",
    "text": r"[^\s`'][^\n\r]{0,240}?",
    "limit": r"[\w(][\w()]{0,30}(?: ?[-+*/]{1,2} ?[\w()]{1,30}){0,5}",
}
_UNNAMED = {
    "index": r"(?:0 <= )?(?:tl\.broadcast_to\(\w+, \[[\w, ]{1,40}\]\)|\w{1,20})",
    **dict.fromkeys(("rows", "any_size"), r"\d{1,20}+"),
    "any_word": r"\w{1,30}+",
    "call": r"(?:\(\))?:?",
    "got": r"[^\n\r]{0,160}?\b[Gg]ot",
    "loss_op": r"nll_loss|cross_entropy",
    "assertion": r"[Aa]ssertion",
    "nothing": r"`[`']",
    "numbers": r"[\s\w.,+()\[\]:>-]{0,1800}?",
    "nonfinite": r"(?<![a-z])-?(?:nan|inf)\b",
    "one": r"1(?:\.0)?(?![\d.e])",
    "says_nan": r"[^\n\r]{0,160}?(?<![\w/\\'.-])(?i:nans?|non-?finite)(?![\w/\\'-])",
    # Any NaN with a gradient, or a matrix of nothing else: a metric may well be NaN for some class.
    "nan_values": r"(?:(?=[^()]{0,1800}?\bnan\b)[^()]{1,1800}?grad_fn"
    r"|\[\[(?:nan|[][\s,.>]){8,1800}+(?=\)|device|dtype))",
    "tiny": r":? (?:\d(?:\.\d{1,20})?e-\d|0\.0(?:00|\b))",
}
"""Fields whose text is not kept."""
_ANYTHING = r"(?s:.{0,240}?)"
_GAP = r"""[\s`'"“”‘’*>│\\]{0,160}?"""  # noqa: RUF001
_MENTION = re.compile(
    r"\b(?:raise \w+\(|print\(|except |match=|[Nn]o \Z|when (?:the )?\Z)"
    r"|\b(?:[Ii]f|whether) [\w '\"`]{0,20}\Z"
    r"|_ASSERT\(|::test\w*\[|\b(?:log\w*|warnings)\.\w+\("
    # A string that is an argument, an assert's message, or a line of a numbered listing.
    r"""|(?:\), |(?<!side )\bassert \S.*, |\d [ │]{4,})f?["'][^"']*\Z"""
)
_TOKEN = re.compile(r"\{(\w+)\}|([A-Za-z0-9]+)|([^\s`'\"*])")


@dataclass(frozen=True)
class Known:
    """One fault that logs tell of."""

    name: str
    code: str
    family: str
    purpose: str
    """What `torchsan run` is good for here. It stands once, at the top of the file."""
    messages: Sequence[str]
    """The first whose fields the log fills is used."""
    causes: Sequence[str]
    """The likeliest first."""
    asserts: Sequence[str] = ()
    """Wordings of a GPU kernel's assert."""
    errors: Sequence[str] = ()
    """Wordings of an error on the host."""
    clues: Mapping[str, str] = field(default_factory=dict)
    """A cause that goes first when the value is `at_bound`, `negative` or `ignore_index`."""
    narrower: Mapping[str, str] = field(default_factory=dict)
    """Another entry, by name, that applies if its regex is in the message or the traceback."""
    requires: str = ""
    """A regex that must be in the message or in the user's line, for a wording that others use too."""
    last_resort: bool = False
    """Whether any other finding of its family says more, and so takes its place."""
    passing: bool = False
    """Whether it is only a note if it is printed, not raised, and a finite loss follows."""
    surfaces_nearby: bool = False
    """Whether even a traceback that cannot be trusted is close enough for `narrower`."""
    reads_allocation: bool = False
    """Whether an allocator's figures follow. The entry `NAME-CAUSE` then applies, if there is one."""
    options: str = ""
    """The options of `torchsan run` to try."""
    advice: str = ""
    """The help line, where `torchsan run` has nothing to add."""
    severity: Severity = "error"
    phase: Phase = "forward"

    def message(self, values: Mapping[str, object]) -> str:
        message = next(
            form.format_map(values)
            for form in self.messages
            if all(name in values for _, name, _, _ in string.Formatter().parse(form) if name)
        )
        return re.sub(r"(?<= 1 )(row|node|channel|feature)s\b", r"\1", message)


def known() -> Mapping[str, Known]:
    return _known(tuple(families.FAMILIES))


@functools.cache
def _known(packages: tuple[str, ...]) -> Mapping[str, Known]:
    found = {}
    for family, table in families.tables("wordings.toml", packages):
        purpose = table.pop("purpose")
        for name, entry in table.items():
            found[name] = Known(name, family=family, purpose=purpose, **entry)
    return found


def read_error(name: str, text: str) -> dict[str, int | str] | None:
    """For a live check: the fields of the first of an entry's `errors` that is in `text`."""
    for wording in known()[name].errors:
        if all(word in text for word in _words(wording)) and (
            found := _regex(wording).search(text)
        ):
            return fields(found)
    return None


@functools.cache
def _words(wording: str) -> list[str]:
    words = {word for _, word, _ in _TOKEN.findall(wording) if len(word) > 2}
    return sorted(words, key=len, reverse=True)


@functools.cache
def _regex(wording: str) -> re.Pattern[str]:
    def piece(token: re.Match[str]) -> str:
        name, word, mark = token.groups()
        if name is None:
            return r"\n?".join(word) if word else re.escape(mark)
        return f"(?P<{name}>{_FIELDS[name]})" if name in _FIELDS else f"(?:{_UNNAMED[name]})"

    parts = (_GAP.join(map(piece, _TOKEN.finditer(part))) for part in wording.split("{}"))
    return re.compile(_ANYTHING.join(parts))


class Finder:
    """Finds wordings in one window. A regex is built and run only if all its words are there."""

    def __init__(self, window: Window) -> None:
        self.window = window
        # Lines that differ only in their numbers, as most of a long log do, are searched once.
        # Pairs of lines keep the words that a terminal broke in two.
        raw = window.text.encode(errors="replace").replace(b"\r", b"\n")
        lines = raw.translate(None, b"0123456789").split(b"\n")
        distinct = b" ".join(map(b"".join, set(zip(lines, [*lines[1:], b""], strict=True))))
        self._has = functools.cache(
            lambda word: word.encode().translate(None, b"0123456789") in distinct
        )

    def has(self, *words: str) -> bool:
        """Whether any of these words may be in the window."""
        return any(map(self._has, words))

    def find(self, wording: str) -> Iterator[re.Match[str]]:
        if not all(map(self._has, _words(wording))):
            return
        for found in _regex(wording).finditer(self.window.text, self.window.start):
            if found.start() >= self.window.end:
                return
            yield found


def is_mention(text: str, position: int) -> bool:
    """Whether what stands here is source code or talk, such as `raise Stop("loss is nan")`."""
    return bool(_MENTION.search(text[line_start(text, position, 60) : position]))


def fields(found: re.Match[str]) -> dict[str, int | str]:
    """The parts of a message that vary, in torchsan's terms."""
    values: dict[str, int | str] = {}
    for name, text in found.groupdict().items():
        if name.endswith("dtype"):
            text = python_dtype(text)
        elif name.endswith("shape"):
            text = str(tuple(map(int, re.findall(r"-?\d+", text))))
        elif name == "limit":
            text = re.sub(r"(?<=\d)L+\b", "", text)  # The suffix of a C++ literal.
        values[name] = int(text) if name in NUMBERS else text.strip("`'\" ")
    if isinstance(last := values.get("last"), int):
        values.setdefault("bound", last + 1)
    if isinstance(bound := values.get("bound"), int) and bound > 0:
        values["last"] = bound - 1
    return values
