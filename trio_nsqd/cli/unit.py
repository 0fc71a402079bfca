"""`trio-nsqd systemd`: unit files for this installation."""

import json
import os
import re
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

import trio_nsqd
from trio_nsqd import values
from trio_nsqd.cli import flags
from trio_nsqd.cli.client import checked
from trio_nsqd.integrations.systemd import SOCKET_NAMES
from trio_nsqd.options import Options

_HIDDEN = ("/home", "/root", "/run/user", "/tmp", "/var/tmp")  # by ProtectHome and PrivateTmp
_PORT_ENDINGS = {"tcp": "50", "http": "51", "https": "52"}

_SERVICE = """\
[Unit]
Description=trio-nsqd message daemon{instance}
After=network.target

[Service]
Type=notify
ExecStart={command}
ExecReload={kill} -HUP $MAINPID
EnvironmentFile=-/etc/default/trio-nsqd
Restart=on-failure
WatchdogSec=30
TimeoutStopSec={stop_timeout}
LimitNOFILE=524288

DynamicUser=yes
StateDirectory={state}
StateDirectoryMode=0700{writable}
UMask=0077
CapabilityBoundingSet=
NoNewPrivileges=yes
LockPersonality=yes
MemoryDenyWriteExecute=yes
PrivateDevices=yes
PrivateTmp=yes
PrivateUsers=yes
ProcSubset=pid
ProtectClock=yes
ProtectControlGroups=yes
ProtectHome=yes
ProtectHostname=yes
ProtectKernelLogs=yes
ProtectKernelModules=yes
ProtectKernelTunables=yes
ProtectProc=invisible
ProtectSystem=strict
RestrictAddressFamilies=AF_INET AF_INET6 AF_UNIX
RestrictNamespaces=yes
RestrictRealtime=yes
RestrictSUIDSGID=yes
SystemCallArchitectures=native
SystemCallErrorNumber=EPERM
SystemCallFilter=@system-service
SystemCallFilter=~@privileged @resources

[Install]
WantedBy=multi-user.target
"""

_SOCKET = """\
[Unit]
Description=trio-nsqd {name} socket{instance}

[Socket]
ListenStream={address}
FileDescriptorName={name}
Service={service}
Backlog=65535

[Install]
WantedBy=sockets.target
"""


def _quoted(word: str) -> str:
    word = word.replace("%", "%%").replace("$", "$$")
    return word if re.fullmatch(r"[\w@%$+=:,./-]+", word) else json.dumps(word, ensure_ascii=False)


def _unreadable(paths: Iterable[str]) -> list[str]:
    """Those that the service's own user, in its sandbox, could not read."""
    found = []
    for given in filter(None, paths):
        path = Path(given).absolute()
        ways = [way for end in (path, path.resolve()) for way in (end, *end.parents) if way.exists()]
        if any(str(way) in _HIDDEN or not way.stat().st_mode & (0o001 if way.is_dir() else 0o004) for way in ways):
            found.append(str(path))
    return list(dict.fromkeys(found))


def _address(options: Options, name: str, template: bool) -> str:
    """A template's instance is the start of its ports: 41 gives 4150 and 4151, 42 gives 4250 and 4251."""
    if template:
        return f"{'0.0.0.0' if options.public else '127.0.0.1'}:%i{_PORT_ENDINGS[name]}"
    return options.listen_address(name)


def _service(options: Options, arguments: list[str], template: bool) -> str:
    state = "trio-nsqd-%i" if template else "trio-nsqd"
    command = [*map(_quoted, [sys.executable, "-P", "-m", "trio_nsqd", *arguments])]
    writable = ""
    if options.data_path and not template:
        writable = f"\nReadWritePaths={_quoted(os.path.abspath(options.data_path))}\nUser=trio-nsqd"
    else:
        command.append(f"--data-path=%S/{state}")
    if template:
        command += [
            "--node-id=%i",
            *(f"--{name}-address={_address(options, name, True)}" for name in SOCKET_NAMES),
        ]
    return _SERVICE.format(
        instance=" on port %i50" if template else "",
        command=" ".join(command),
        kill=shutil.which("kill", path=os.defpath) or "/bin/sh -c 'kill \"$$@\"' kill",
        stop_timeout="infinity" if options.sigterm == "drain" else "90",
        state=state,
        writable=writable,
    )


def systemd(
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[-- DAEMON FLAGS...]")] = None,
    socket: Annotated[
        str | None, typer.Option(metavar="tcp|http|https", help="Print that socket's unit instead.")
    ] = None,
    template: Annotated[
        bool,
        typer.Option("--template", help="For one node per core: trio-nsqd@41 takes ports 4150 and 4151."),
    ] = False,
) -> None:
    """Print a hardened systemd unit for this installation. Its first line says where to save it."""
    given = flags.normalise(arguments or [])
    options, at = flags.load_arguments(given), "@" * template
    if socket:
        name = checked("--socket", socket, values.choice(*SOCKET_NAMES))
        address = _address(options, name, template).removeprefix(":")
        instance, service = (" of node %i", "trio-nsqd@%i.service") if template else ("", "trio-nsqd.service")
        print(f"# /etc/systemd/system/trio-nsqd-{name}{at}.socket")
        print(_SOCKET.format(name=name, address=address, instance=instance, service=service), end="")
        return
    configs = [argument.removeprefix("--config=") for argument in given if argument.startswith("--config=")]
    files = [*configs, options.tls_cert, options.tls_key, options.tls_root_ca_file]
    if relative := [path for path in (*files, options.data_path) if path and not os.path.isabs(path)]:
        raise flags.UsageError(f"a unit needs an absolute path, not {relative[0]}")
    print(f"# /etc/systemd/system/trio-nsqd{at}.service")
    print(_service(options, given, template), end="")
    for path in _unreadable([sys.executable, os.path.dirname(trio_nsqd.__file__)]):
        print(
            f"warning: the service's sandbox cannot read {path}; install into a venv under /opt",
            file=sys.stderr,
        )
    for path in _unreadable(files):
        print(
            f"warning: the service's sandbox cannot read {path}; let in a SupplementaryGroups=",
            file=sys.stderr,
        )
    if options.data_path and not template:
        print(f"note: create the user trio-nsqd, and give it {options.data_path}", file=sys.stderr)
