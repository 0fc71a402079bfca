"""From nsqd's flags, environment variables and config file to `Options`."""

import difflib
import os
import re
import tomllib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, get_args

import attrs

from trio_nsqd import values
from trio_nsqd.cli.errors import UsageError
from trio_nsqd.logger import logger
from trio_nsqd.model.declared import parse_topics
from trio_nsqd.options import DURATION, FLAGS, PERIOD, Flag, OptionError, Options, StartupError

_BY_NAME = {flag.name: name for name, flag in FLAGS.items()}
_BY_KEY = {flag.key: name for name, flag in FLAGS.items()}
_WHOLE_NUMBERS = {field.name for field in attrs.fields(Options) if get_args(field.type)[0] is int}

_PREFIX = "TRIO_NSQD_"
_OTHER_VARIABLES = "config", "nsqd_tcp_address", "nsqd_http_address", "auth_secret"  # the last three are the tools'
_NEARLY = 0.8  # difflib's ratio. Kubernetes sets TRIO_NSQD_SERVICE_HOST and the like, which must stay below it

Warn = Callable[[str], None]


class _Given(NamedTuple):
    """An option's value, and the flag, variable or key that set it."""

    source: str
    value: object


def variable(name: str) -> str:
    return _PREFIX + name.upper().replace("-", "_")


def _unknown(what: str, name: str, known: Iterable[str], dashes: str = "") -> UsageError:
    guesses = difflib.get_close_matches(name, list(known), 1)
    return UsageError(f"unknown {what} {dashes}{name}" + (f"; did you mean {dashes}{guesses[0]}?" if guesses else ""))


def normalise(arguments: Sequence[str]) -> list[str]:
    """Spell Go's `-flag value`, `-flag=value` and bare `--switch` as `--flag=value`."""
    result: list[str] = []
    rest = iter(arguments)
    for argument in rest:
        name, equals, value = argument.removeprefix("-").removeprefix("-").partition("=")
        if not argument.startswith("-"):
            hint = (
                f"; write {result[-1].removesuffix('true')}{argument}"
                if result and result[-1].endswith("=true")
                else ""
            )
            raise UsageError(f"unexpected argument {argument!r}{hint}")
        if name in ("h", "help", "version"):
            return ["--version" if name == "version" else "--help"]
        if argument == "--":
            continue
        if name not in _BY_NAME and name != "config":
            raise _unknown("flag", name, [*_BY_NAME, "config"], "--")
        if not equals:
            given = "true" if name != "config" and FLAGS[_BY_NAME[name]].kind.bare else next(rest, None)
            if given is None:
                raise UsageError(f"flag --{name} needs a value")
            value = given
        result.append(f"--{name}={value}")
    return result


def config_path(normalised: Sequence[str]) -> str:
    """What --config names, if anything."""
    paths = (each.removeprefix("--config=") for each in reversed(normalised) if each.startswith("--config="))
    return next(paths, "")


def _from_config(flag: Flag, value: object) -> object:
    """In nsqd's config, a duration without a unit is milliseconds."""
    if flag.kind not in (DURATION, PERIOD):
        return value
    # As text, a fraction is refused for lack of a unit, and not taken for seconds.
    return f"{value}ms" if str(value).isdecimal() else str(value)


def _read_toml(path: str) -> dict[str, object]:
    try:
        return tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except UnicodeError:
        raise StartupError(f"cannot read --config {path}: it is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise StartupError(f"cannot read --config {path}: {error.strerror}") from None
    except tomllib.TOMLDecodeError as error:
        hint = 'lines look like key = "text", key = 5 or key = true, with plain spaces and quotes'
        raise StartupError(f"--config {path} is not valid TOML: {error}; {hint}") from None


def _read_config(path: str, warn: Warn) -> dict[str, _Given]:
    given = {}
    for key, value in _read_toml(path).items():
        if key == "topics":
            try:
                parse_topics(value)
            except StartupError as error:
                raise UsageError(f"{path}: {error}") from None
            given[key] = _Given(f"{key} in {path}", value)
            continue
        if name := _BY_KEY.get(key):
            given[name] = _Given(f"{key} in {path}", _from_config(FLAGS[name], value))
            continue
        name = _BY_NAME.get(key.lower().replace("_", "-")) or _BY_KEY.get(key.lower().replace("-", "_"))
        if not name:
            raise UsageError(f"{path}: {_unknown('key', key, [*_BY_KEY, 'topics'])}")
        # nsqd ignores a dashed key, and its own example once had one. But that must not leave a node unprotected.
        if "-" not in key or name.startswith(("tls_", "auth_")):
            raise UsageError(f"{path}: unknown key {key}; did you mean {FLAGS[name].key}?")
        warn(f"{path}: ignoring the key {key}, as nsqd does; write {FLAGS[name].key}")
    return given


def _read_variables(environ: Mapping[str, str], warn: Warn) -> dict[str, _Given]:
    """A variable is named after an option's flag or after its config key."""
    names = {spelling.replace("-", "_"): name for spelling, name in (_BY_NAME | _BY_KEY).items()}
    known = [*names, *_OTHER_VARIABLES]
    given: dict[str, _Given] = {}
    for source in sorted(source for source in environ if source.upper().startswith(_PREFIX)):
        spelling, value = source[len(_PREFIX) :].lower(), environ[source]
        if spelling not in known or source != variable(spelling):
            if guesses := difflib.get_close_matches(spelling, known, 1, _NEARLY):
                raise UsageError(f"unknown variable {source}; did you mean {variable(guesses[0])}?")
            warn(f"ignoring the variable {source}, which names no option")
        elif name := names.get(spelling):
            first = given.setdefault(name, _Given(source, value))
            if first.value != value:
                raise UsageError(f"{first.source} and {source} are one option, but differ; unset one")
    return given


def _read_flags(arguments: Iterable[str], warn: Warn) -> dict[str, _Given]:
    """As in Go, the last value counts, unless the flag takes several."""
    given, lists = {}, defaultdict[str, list[str]](list)
    for argument in arguments:
        source, _, text = argument.partition("=")
        if not (name := _BY_NAME.get(source[2:])):
            continue  # it is --config
        value: object = text
        if FLAGS[name].kind.repeats:
            lists[name].append(text)
            value = lists[name]
        elif name in _WHOLE_NUMBERS and re.fullmatch("0+[1-7][0-7]+", text):
            value = int(text, 8)
            warn(f"{argument} starts with 0, so as in nsqd it is octal: {value}")
        given[name] = _Given(source, value)
    return given


def _within_ceiling(flag: Flag, given: _Given, warn: Warn) -> object:
    with suppress(ValueError):  # Options will say what is wrong
        if flag.kind.ceiling and values.size()(given.value) > flag.kind.ceiling:
            warn(f"{given.source} is {given.value}, but the limit is {flag.kind.ceiling} bytes, so that applies")
            return flag.kind.ceiling
    return given.value


def load(arguments: Sequence[str], warn: Warn = logger.warning, environ: Mapping[str, str] = os.environ) -> Options:
    """A flag beats a variable, which beats the config file. Raises UsageError or StartupError."""
    arguments = normalise(arguments)
    config = config_path(arguments) or environ.get(variable("config"))
    given = _read_config(config, warn) if config else {}
    given |= _read_variables(environ, warn) | _read_flags(arguments, warn)
    settings: dict[str, Any] = {name: each.value for name, each in given.items()}
    settings |= {name: _within_ceiling(FLAGS[name], given[name], warn) for name in given if name in FLAGS}
    try:
        return Options(**settings)
    except OptionError as error:
        raise UsageError(f"invalid value {error.value!r} for {given[error.name].source}: {error.reason}") from None
