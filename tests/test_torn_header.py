import pytest

from trio_nsqd.log import records
from trio_nsqd.log.journal_file import JournalFile

from . import wire
from .fake_disk import File


@pytest.mark.parametrize("length", [0, 13, 14, 15, 16, records.HEADER_SIZE - 1])
async def test_a_journal_file_that_a_crash_cut_short_in_its_header_does_not_stop_a_start(rig, length):
    await rig.publish([b"kept"])
    image = rig.disk.after_kill()
    image.files[JournalFile(99).name] = File(records.header()[:length])
    await rig.restart(image)
    assert wire.bodies(await rig.drain()) == [b"kept"]
