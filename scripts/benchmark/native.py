"""The benchmark's C files are compiled when they are first needed."""

import ctypes
import subprocess
import tempfile
from pathlib import Path


def compile_library(name, *flags):
    with tempfile.TemporaryDirectory(prefix="nsq-bench-") as folder:
        source, library = Path(__file__).with_name(name), f"{folder}/{name}.so"
        options = "-O2", "-Wall", "-Wextra", "-shared", "-fPIC", "-Wl,-Bsymbolic"
        subprocess.run(["cc", *options, "-o", library, source, *flags], check=True)
        return ctypes.CDLL(library)
