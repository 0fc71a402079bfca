import threading

import trio

from trio_nsqd.disk import workers


async def test_a_slow_disk_gets_a_thread_for_each_job_and_a_quick_one_few(monkeypatch):
    pool, together = workers.Workers(64), threading.Barrier(40, timeout=10)
    monkeypatch.setattr(workers, "_SLOW", -1)
    async with trio.open_nursery() as nursery:
        for _ in range(40):
            nursery.start_soon(pool.run, together.wait)

    monkeypatch.setattr(workers, "_SLOW", 1000)
    for _ in range(40):
        await pool.run(int)
    assert len({await pool.run(threading.get_ident) for _ in range(200)}) <= workers._FEW
    pool.close()
