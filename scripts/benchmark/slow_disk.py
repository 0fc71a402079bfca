"""Starts programs whose syncs are as slow as a cloud volume's. slow_disk.c has the model."""

import ctypes
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

from .native import compile_library


@cache
def _library():
    return compile_library("slow_disk.c", "-pthread")


@cache
def _slowed_thread():
    thread = ThreadPoolExecutor(1)
    if error := thread.submit(_library().slow_this_thread).result():
        raise RuntimeError(f"the cloud disk needs seccomp's notifications, from Linux 5.19: {os.strerror(error)}")
    return thread


def popen(*arguments, **options):
    return _slowed_thread().submit(subprocess.Popen, *arguments, **options).result()


@contextmanager
def stalled():
    """Meanwhile no sync of those programs ends."""
    flag = ctypes.c_int.in_dll(_library(), "stalled")
    flag.value = True
    try:
        yield
    finally:
        flag.value = False
