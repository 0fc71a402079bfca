"""A row that fails says so, and the rest of a long run goes on."""

import traceback
from contextlib import contextmanager

titles = []


@contextmanager
def reported(title):
    try:
        yield
    except Exception:
        traceback.print_exc()
        print(f"| {title} | **failed** |", flush=True)
        titles.append(title)
