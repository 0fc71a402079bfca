"""Data folders: the samples, and moving one between real files and the fake disk."""

import tarfile
from pathlib import Path

from .fake_disk import FakeDisk


def unpack(name, folder):
    with tarfile.open(Path(__file__).parent / "data" / name) as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            (path := folder / member.name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(archive.extractfile(member).read())
    return folder


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def write_out(disk, folder):
    for name, data in disk.files.items():
        (folder / name).write_bytes(disk._database if name == "state.db" else data)


def read_in(folder):
    disk = FakeDisk()
    for name, data in files(folder).items():
        disk.put(name, [data])
    disk._database = (folder / "state.db").read_bytes()
    return disk
