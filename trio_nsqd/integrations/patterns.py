"""Go's regular expressions (RE2), as an auth server's grants use them on topic and channel names.

The `regex` package does the matching. It reads some of RE2's syntax in other ways and adds much of its own, so a
pattern is first rewritten token by token into a form that means one thing, and any token that Go lacks is refused.
Only whether a one-line name matches is asked, so captures, laziness and every flag but `i` are dropped.
"""

import re
from collections.abc import Callable
from functools import lru_cache, partial

import attrs

MATCH_TIMEOUT = 0.05  # unlike RE2, `regex` backtracks
_MOST_REPEATS = 1000  # as in Go, where nested counts multiply

_CHARACTER = r"\\x\{[0-9A-Fa-f]+\}|\\x[0-9A-Fa-f]{2}|\\0[0-7]{0,2}|\\[1-7][0-7]{1,2}|\\?."
_CLASS = r"\\[dDsSwW]|\\[pP](?:[A-Z]|\{\^?\w+\})"
_COUNT = r"0|[1-9][0-9]*"
_TOKEN = re.compile(
    rf"""
      \\Q(?P<quoted>.*?)(?:\\E|\Z)
    | \[(?P<negated>\^?+)(?P<members>\]?+(?:\[:\^?\w+:\]|\\.|[^\]\\])*+)\]
    | (?P<repeat>[*+?]|\{{(?P<least>{_COUNT})(?:,(?P<most>{_COUNT})?)?\}})\??
    | \(\?(?P<on>[imsU]*)(?:-(?P<off>[imsU]+))?(?P<flags_end>[:)])
    | (?P<group>\((?!\?)|\(\?P?<\w+>)
    | (?P<anchor>[$^]|\\[AzbB])
    | (?P<class>\.|{_CLASS})
    | {_CHARACTER}
    """,
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_MEMBER = re.compile(rf"(\[:\^?\w+:\]|{_CLASS})|({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL | re.ASCII)
_POSIX = re.compile(r"\[:\^?(alnum|alpha|ascii|blank|cntrl|digit|graph|lower|print|punct|space|upper|word|xdigit):\]")
_CONTROLS = {"a": "\a", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v"}


@attrs.define
class _Group:
    """A parenthesis that is still open, or the whole pattern."""

    ignores_case: bool = False
    repeats: int = 1  # the most times that anything within it is counted out


def _literal(character: str) -> str:
    return f"\\U{ord(character):08x}"


def _unescape(token: str) -> str:
    if token == "\\":
        raise ValueError("it ends in a backslash")
    if len(token) == 1:
        return token
    escaped = token[1:]
    if escaped[0] == "x" and len(escaped) > 1:
        return chr(int(escaped[1:].strip("{}"), 16))
    if escaped == "0" or len(escaped) > 1:
        return chr(int(escaped, 8))
    if escaped.isascii() and not escaped.isalnum():
        return escaped
    if escaped not in _CONTROLS:
        raise ValueError(f"Go has no {token}")
    return _CONTROLS[escaped]


def _member(match: re.Match[str]) -> str:
    """Rewrite one class, character or range from between square brackets."""
    named, low, high = match.groups()
    if not named:
        return "-".join(_literal(_unescape(end)) for end in (low, high) if end)
    if named.startswith("[") and not _POSIX.fullmatch(named):
        raise ValueError(f"Go has no {named}")
    return named


def _atom(token: re.Match[str]) -> str:
    """Rewrite a token that matches one character or one position."""
    if token["members"]:
        return f"[{token['negated']}{_MEMBER.sub(_member, token['members'])}]"
    if token["anchor"] or token["class"]:
        return token[0].replace(r"\z", r"\Z")
    if token[0] in ("(", "["):
        raise ValueError(f"Go cannot read {token.string[token.start() :][:8]}")
    return _literal(_unescape(token[0]))


def _rewrite(pattern: str) -> str:
    parts: list[str] = []
    groups = [_Group()]
    repeats = 0  # of the last thing, if it is one that can be repeated
    for token in _TOKEN.finditer(pattern):
        group = groups[-1]
        if token["repeat"]:
            repeats *= int(token["most"] or token["least"] or 1) or 1
            if not 0 < repeats <= _MOST_REPEATS:
                raise ValueError(f"Go refuses the repetition {token[0]}")
            parts.append(token["repeat"])
            group.repeats, repeats = max(group.repeats, repeats), 0
        elif token["group"] or token["flags_end"]:
            ignores_case = (group.ignores_case or "i" in (token["on"] or "")) and "i" not in (token["off"] or "")
            if token["flags_end"] == ")":
                group.ignores_case = ignores_case
            else:
                parts.append("(?:")
                groups.append(_Group(ignores_case))
                repeats = 0
        elif token[0] == ")":
            if len(groups) == 1:
                raise ValueError("it has a ) too many")
            parts.append(")")
            repeats = groups.pop().repeats
            groups[-1].repeats = max(groups[-1].repeats, repeats)
        elif token[0] == "|":
            parts.append("|")
            repeats = 0
        else:
            for atom in [_atom(token)] if token["quoted"] is None else map(_literal, token["quoted"]):
                parts.append(f"(?{'i' * group.ignores_case}:{atom})")
                repeats = 1
    return "".join(parts)


@lru_cache(maxsize=1024)
def searcher(pattern: str) -> Callable[[str], object]:
    """A function that is true of a name with a match anywhere in it, or raises TimeoutError. Raises ValueError."""
    import regex  # on first use: most daemons have no auth server

    try:
        compiled = regex.compile(_rewrite(pattern), regex.VERSION0, cache_pattern=False)
    except regex.error as error:
        raise ValueError(str(error).partition(" at position")[0]) from None  # which is not in the original
    except (RecursionError, OverflowError):
        raise ValueError("it is too large") from None
    return partial(compiled.search, timeout=MATCH_TIMEOUT)
