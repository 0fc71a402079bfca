"""The topics and channels that the config file declares, in `[topics.NAME]` and `[topics.NAME.channels.NAME]`."""

from collections.abc import Mapping
from typing import Any

import attrs

from trio_nsqd.model.settings import ChannelSettings, Overrides, TopicSettings, parse_overrides
from trio_nsqd.options import StartupError
from trio_nsqd.protocol import names


@attrs.frozen
class Declared:
    """What the file says of one topic."""

    settings: Overrides = attrs.Factory(dict)
    channels: dict[str, Overrides] = attrs.Factory(dict)

    def settings_of(self, channel: str | None) -> Overrides:
        return self.settings if channel is None else self.channels.get(channel, {})


def parse_topics(tables: object) -> dict[str, Declared]:
    """Raises StartupError, naming the table."""
    declared = {}
    for name, table in _named_tables("topics", tables).items():
        path, own = f"topics.{name}", {key: value for key, value in table.items() if key != "channels"}
        channels = _named_tables(f"{path}.channels", table.get("channels", {}))
        declared[name] = Declared(
            _settings(path, TopicSettings, own),
            {each: _settings(f"{path}.channels.{each}", ChannelSettings, channels[each]) for each in channels},
        )
    return declared


def _named_tables(path: str, tables: object) -> Mapping[str, Mapping[str, Any]]:
    if not isinstance(tables, Mapping) or not all(isinstance(table, Mapping) for table in tables.values()):
        raise StartupError(f"[{path}] may hold only tables, such as [{path}.NAME]")
    for name in tables:
        if not names.is_valid(name) or names.is_ephemeral(name):
            raise StartupError(f"[{path}.{name}]: a name is 1 to 64 of a-z A-Z 0-9 . _ - and is not ephemeral")
    return tables


def _settings(path: str, kind: type[TopicSettings | ChannelSettings], table: Mapping[str, Any]) -> Overrides:
    for key, value in table.items():
        if isinstance(value, Mapping):
            hint = 'a channel goes in [topics.NAME.channels.NAME], and a name with a dot needs "quotes"'
            raise StartupError(f"[{path}.{key}] is not a topic or a channel: {hint}")
    try:
        return parse_overrides(kind, table)
    except ValueError as error:
        raise StartupError(f"[{path}]: {error}") from None
