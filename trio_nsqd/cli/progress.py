"""How long commands show their progress."""

import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Progress = Callable[[int, int], None]  # hears how much more of the total is done, and of how many messages in all


@contextmanager
def progress_bar(verb: str, total: int | None, *, shown: bool = True) -> Iterator[Progress]:
    if not (shown and sys.stderr.isatty()):
        yield lambda more, count: None
        return
    from rich import progress
    from rich.console import Console

    counter = progress.TextColumn("{task.fields[count]:,} " + verb)
    columns = progress.BarColumn(), progress.TaskProgressColumn(), counter, progress.TimeElapsedColumn()
    with progress.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("", total=total, count=0)
        yield lambda more, count: bar.update(task, advance=more, count=count)


@contextmanager
def progress_of(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal. Elsewhere, a line for each tenth of a job long enough to need it."""
    if sys.stderr.isatty():
        from rich import progress
        from rich.console import Console

        with progress.Progress(console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(label, total=total)
            yield lambda amount: bar.advance(task, amount)
        return
    done = 0

    def advance(amount: int) -> None:
        nonlocal done
        before, done = done, done + amount
        if total and 10 * done // total > 10 * before // total:
            print(f"{label}: {100 * done // total}%", file=sys.stderr)

    yield advance


def size_of_file(descriptor: int) -> int | None:
    """None for a pipe or the like."""
    status = os.fstat(descriptor)
    return status.st_size if stat.S_ISREG(status.st_mode) else None
