"""From nsqd's flags, environment variables and config file to `Options`."""

import difflib
import os
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any

import attrs
import typer

from trio_nsqd import values
from trio_nsqd.options import DURATION, FLAGS, PERIOD, Flag, OptionError, Options, StartupError

_BY_NAME = {flag.name: name for name, flag in FLAGS.items()}
_BY_KEY = {flag.key: name for name, flag in FLAGS.items()}


class UsageError(Exception):
    """Exits with status 2."""


def variable(name: str) -> str:
    return "TRIO_NSQD_" + name.upper().replace("-", "_")


def _unknown(what: str, name: str, known: Iterable[str], dashes: str = "") -> UsageError:
    guesses = difflib.get_close_matches(name, list(known), 1)
    return UsageError(f"unknown {what} {dashes}{name}" + (f"; did you mean {dashes}{guesses[0]}?" if guesses else ""))


def normalise(arguments: Sequence[str]) -> list[str]:
    """Spell Go's `-flag value`, `-flag=value` and bare `--switch` as `--flag=value`, which typer takes."""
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


def describe_default(name: str) -> str:
    """As one would type it; empty if the help text has to explain."""
    default = attrs.fields_dict(Options)[name].default
    if isinstance(default, float):
        return values.format_duration(default)
    return str(default).lower() if isinstance(default, int | str) else ""


def parameters() -> list[Parameter]:
    """One for each option, for typer. They stay text, and unset unless given."""
    result = []
    for name, flag in FLAGS.items():
        help = flag.help + (" May be repeated." if flag.kind.repeats else "")
        option = typer.Option(f"--{flag.name}", help=help, metavar=flag.kind.metavar, show_default=False)
        if default := describe_default(name):
            option.help += f"  [default: {default}]"
        kind: Any = list[str] | None if flag.kind.repeats else str | None
        result.append(Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind, option]))
    return result


def _from_config(flag: Flag, value: object) -> object:
    """In nsqd's config, a duration without a unit is milliseconds."""
    return f"{value}ms" if flag.kind in (DURATION, PERIOD) and str(value).isdecimal() else value


def _read_config(path: str) -> dict[str, tuple[str, object]]:
    try:
        table = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except UnicodeError:
        raise StartupError(f"cannot read --config {path}: it is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise StartupError(f"cannot read --config {path}: {error.strerror}") from None
    except tomllib.TOMLDecodeError as error:
        hint = 'lines look like key = "text", key = 5 or key = true, with plain spaces and quotes'
        raise StartupError(f"--config {path} is not valid TOML: {error}; {hint}") from None
    given = {}
    for key, value in table.items():
        if key not in _BY_KEY:
            if name := _BY_NAME.get(key.lower().replace("_", "-")) or _BY_KEY.get(key.lower()):
                raise UsageError(f"{path}: unknown key {key}; did you mean {FLAGS[name].key}?")
            raise UsageError(f"{path}: {_unknown('key', key, _BY_KEY)}")
        if isinstance(value, float) and FLAGS[_BY_KEY[key]].kind in (DURATION, PERIOD):
            value = str(value)  # which is refused for lack of a unit, not taken for seconds
        given[_BY_KEY[key]] = f"{key} in {path}", _from_config(FLAGS[_BY_KEY[key]], value)
    return given


def load(flags: Mapping[str, object], config: str | None, environ: Mapping[str, str] = os.environ) -> Options:
    """A flag beats a variable, which beats the config file. Raises UsageError or StartupError."""
    config = config or environ.get(variable("config"))
    given = _read_config(config) if config else {}
    for name, flag in FLAGS.items():
        if variable(flag.name) in environ:
            given[name] = variable(flag.name), environ[variable(flag.name)]
        if flags.get(name) not in (None, []):
            given[name] = f"--{flag.name}", flags[name]
    settings: dict[str, Any] = {name: value for name, (_, value) in given.items()}
    try:
        return Options(**settings)
    except OptionError as error:
        raise UsageError(f"invalid value {error.value!r} for {given[error.name][0]}: {error.reason}") from None


def load_arguments(arguments: Sequence[str], environ: Mapping[str, str] = os.environ) -> Options:
    """The same, from a command line that typer has not seen."""
    flags: dict[str, Any] = {}
    for argument in normalise(arguments):
        flag, _, value = argument[2:].partition("=")
        name = _BY_NAME.get(flag, flag)
        flags[name] = [*flags.get(name, ()), value] if name in FLAGS and FLAGS[name].kind.repeats else value
    return load(flags, flags.get("config"), environ)
