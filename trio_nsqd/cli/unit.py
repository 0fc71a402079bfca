"""`trio-nsqd systemd`: unit files for this installation."""

import ipaddress
import json
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated

import typer

import trio_nsqd
from trio_nsqd import values
from trio_nsqd.cli import flags
from trio_nsqd.cli.errors import UsageError, checked
from trio_nsqd.integrations.systemd import SOCKET_NAMES
from trio_nsqd.logger import printable
from trio_nsqd.options import Options

_HIDDEN = ("/home", "/root", "/run/user", "/tmp", "/var/tmp")  # by ProtectHome and PrivateTmp
_EMPTIED_AT_BOOT = ("/run", "/var/run")
_PORT_ENDINGS = {"tcp": "50", "http": "51", "https": "52"}

_SERVICE = """\
[Unit]
Description=trio-nsqd message daemon{instance}
After=network.target

[Service]
Type=notify{prepare}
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
ListenStream={address}{access}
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
    for given in paths:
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


def _socket_unit(options: Options, name: str, template: bool) -> str:
    if not (address := _address(options, name, template)):
        raise UsageError(f"--{name}-address is empty, so there is no socket to listen on")
    host, _, port = address.rpartition(":")
    access = ""
    if address.startswith("/"):
        # By default any user could open it.
        address, access = address.replace("%", "%%"), "\nSocketMode=0660"
    elif host in ("", "0.0.0.0", "[::]"):
        # To the daemon each of these means both families. To systemd, only a bare port does.
        address, access = port, "\nBindIPv6Only=both"
    elif host == "localhost":
        address = f"127.0.0.1:{port}"
    else:
        checked(f"host for a socket unit, in --{name}-address,", host.strip("[]"), ipaddress.ip_address)
    instance, service = (" of node %i", "trio-nsqd@%i.service") if template else ("", "trio-nsqd.service")
    return _SOCKET.format(name=name, address=address, access=access, instance=instance, service=service)


def _written(options: Options) -> list[str]:
    """The data folder, if one is given, and the folders of unix sockets."""
    addresses = filter(None, map(options.listen_address, SOCKET_NAMES))
    folders = [os.path.dirname(address) or "." for address in addresses if not values.split_address(address)]
    return list(dict.fromkeys(filter(None, [options.data_path, *folders])))


def _is_under(path: str, folders: Iterable[str]) -> bool:
    return any(Path(path).resolve().is_relative_to(folder) for folder in folders)


def _remake(folder: str) -> str:
    """A line that makes a folder again after a reboot.

    RuntimeDirectory= would take over a folder that others share, and delete it at each stop.
    """
    return f'\nExecStartPre=+/bin/sh -c \'test -d "$$0" || install -d -o trio-nsqd "$$0"\' {_quoted(folder)}'


def _service_unit(options: Options, arguments: list[str], template: bool) -> str:
    state = "trio-nsqd-%i" if template else "trio-nsqd"
    command = [*map(_quoted, [sys.executable, "-P", "-m", "trio_nsqd", *arguments])]
    if not options.data_path:
        command.append(f"--data-path=%S/{state}")
    if template:
        command += ["--node-id=%i", *(f"--{name}-address={_address(options, name, True)}" for name in SOCKET_NAMES)]
    written = " ".join(map(_quoted, _written(options)))
    return _SERVICE.format(
        instance=" on port %i50" if template else "",
        prepare="".join(_remake(folder) for folder in _written(options) if _is_under(folder, _EMPTIED_AT_BOOT)),
        command=" ".join(command),
        kill=shutil.which("kill", path=os.defpath) or "/bin/sh -c 'kill \"$$@\"' kill",
        stop_timeout="15min" if options.sigterm == "drain" else "90",
        state=state,
        writable=written and f"\nReadWritePaths={written}\nUser=trio-nsqd",
    )


def _advice(options: Options, read: list[str]) -> Iterator[str]:
    for path in _unreadable([sys.executable, os.path.dirname(trio_nsqd.__file__)]):
        yield f"warning: the service's sandbox cannot read {path}; install into a venv under /opt"
    for path in _unreadable(read):
        yield f"warning: the service's sandbox cannot read {path}; move it under /etc, or add a SupplementaryGroups="
    for path in _written(options):
        if _is_under(path, _HIDDEN):
            yield f"warning: the service's sandbox cannot see {path}; use a folder under /var/lib or /srv"
        elif path in _EMPTIED_AT_BOOT:
            yield f"warning: the service cannot write to {path} itself; use a folder within it, such as /run/nsq"
        elif _is_under(path, _EMPTIED_AT_BOOT):
            if path == options.data_path:
                yield f"warning: a reboot empties {path}, and loses every message; use a folder under /var/lib or /srv"
            yield f"note: create the user trio-nsqd; the unit makes {path} for it, if that is missing"
        else:
            yield f"note: create the user trio-nsqd, and let it write to {path}"


def _warn(warning: str) -> None:
    print(f"warning: {printable(warning)}", file=sys.stderr)


def systemd(
    arguments: Annotated[list[str] | None, typer.Argument(metavar="-- DAEMON_FLAG")] = None,
    socket: Annotated[
        str | None, typer.Option(metavar="tcp|http|https", help="Print that socket's unit instead.")
    ] = None,
    template: Annotated[
        bool, typer.Option("--template", help="For one node per core: trio-nsqd@41 takes ports 4150 and 4151.")
    ] = False,
) -> None:
    """Print a hardened systemd unit for this installation. Its first line says where to save it."""
    given = flags.normalise(arguments or [])
    if given in (["--help"], ["--version"]):
        raise UsageError(f"a service that is given {given[0]} would not serve")
    options = flags.load(given, _warn, environ={})  # the service will not have this shell's
    at = "@" * template
    own = options.data_path, options.tcp_address, options.http_address, options.https_address
    if template and any(own):
        raise UsageError("--template gives each node its own --data-path and addresses, so leave those out")
    files = flags.config_path(given), options.tls_cert, options.tls_key, options.tls_root_ca_file
    read = list(filter(None, files))
    if relative := [path for path in (*read, *_written(options)) if not os.path.isabs(path)]:
        raise UsageError(f"a unit needs an absolute path, not {relative[0]}")
    if socket is not None:
        name = checked("--socket", socket, values.choice(*SOCKET_NAMES))
        print(f"# /etc/systemd/system/trio-nsqd-{name}{at}.socket\n{_socket_unit(options, name, template)}", end="")
        if _address(options, name, template).startswith("/"):
            print("note: only root may open this socket; add a SocketGroup= for its clients", file=sys.stderr)
        return
    print(f"# /etc/systemd/system/trio-nsqd{at}.service\n{_service_unit(options, given, template)}", end="")
    for line in _advice(options, read):
        print(line, file=sys.stderr)
