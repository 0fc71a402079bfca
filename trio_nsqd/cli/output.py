"""Standard output, which may be a file on a full disk."""

import os
import sys

from trio_nsqd.cli.target import ToolError


def say(text: str) -> None:
    """Print a line now, so that the exit status can tell whether it was written."""
    try:
        print(text, flush=True)
    except BrokenPipeError:
        raise  # the reader has seen enough, and typer exits quietly
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would try again at exit
        raise ToolError(f"cannot write the output: {error.strerror}") from None
