"""`trio-nsqd check` and `export`, which work on a data folder that no daemon is using."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import trio
import typer

from trio_nsqd.cli.flags import variable
from trio_nsqd.cli.progress import progress_of
from trio_nsqd.logger import log_to_stderr, printable
from trio_nsqd.options import Options, StartupError

DataPath = Annotated[Path, typer.Option(metavar="PATH", envvar=variable("data-path"), help="The daemon's --data-path.")]

_CAVEATS = {
    "delayed": "deferred messages will be delivered at once: nsqd keeps no delays on disk",
    "dead": "dead letters will be delivered again, with attempts reset: nsqd has none",
    "settings": "topics and channels lose their settings, such as max_attempts and retain",
    "keys": "topics forget their keys, so a repeated publish will be stored again: nsqd has no keys",
    "large": "messages are over 1 MiB: start nsqd with a --max-msg-size that covers them, or it discards their files",
    "damaged": "messages were lost to damage, and are not in the export",
}


def check(
    data_path: DataPath = Path(),
    repair: Annotated[bool, typer.Option("--repair", help="Rebuild the state database if it is unusable.")] = False,
) -> None:
    """Verify every record and row in a data folder. The status is 1 if anything is wrong."""
    from trio_nsqd.disk.folder import open_folder
    from trio_nsqd.offline.check import Check
    from trio_nsqd.offline.repair import repair as rebuild

    log_to_stderr("error")
    with open_folder(data_path, create=False) as folder, _failing_as("check"):
        checker = Check(folder)
        with progress_of("Reading", checker.total_bytes) as progress:
            checker.verify(progress)
        for line in [
            *(f"note: {note}" for note in checker.notes),
            *(f"problem: {p}" for p in checker.problems),
        ]:
            print(printable(line))
        print(f"{checker.messages} intact messages, finished or not; {len(checker.problems)} problems")
        if checker.needs_repair and repair:
            repaired = rebuild(checker)
            print("Rebuilt the state database. Every topic is paused.")
            if repaired.whole:
                print(f"These lost no rows, so their channels carry on where they were: {', '.join(repaired.whole)}")
            if repaired.restarted:
                print(f"These will deliver all that their files hold, finished or not: {', '.join(repaired.restarted)}")
            print("Start the daemon, create any channel that is missing, and only then unpause each topic.")
        elif checker.problems:
            fix = "Run this again with --repair." if checker.needs_repair else "No repair is needed to start."
            print(fix)
            raise typer.Exit(1)


def export(out: Annotated[Path, typer.Argument(metavar="OUT")], data_path: DataPath = Path()) -> None:
    """Write every topic, channel and unfinished message to OUT, as a data folder that nsqd opens."""
    from trio_nsqd.daemon import ungrouped
    from trio_nsqd.disk.folder import open_folder
    from trio_nsqd.log.store import open_store
    from trio_nsqd.offline.nsqd_export import Export

    async def run() -> Export:
        with (
            ungrouped(),
            open_folder(data_path, create=False) as folder,
            progress_of("Exporting", None) as progress,
        ):
            async with open_store(folder, Options(), writing=False) as store:
                job = Export(store, out, progress)
                await job.run()
        return job

    log_to_stderr("warn")
    with _failing_as("export"):
        tally = trio.run(run).tally
    print(f"exported {tally['written']} messages to {out}")
    for key, caveat in _CAVEATS.items():
        if tally[key]:
            print(f"note: {tally[key]} {caveat}")
    if tally["damaged"]:
        raise typer.Exit(1)


@contextmanager
def _failing_as(verb: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StartupError(f"cannot {verb}: {error}") from None
