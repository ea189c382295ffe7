"""Temporary pools, and the calls that manage a pool."""

import errno
import multiprocessing
import os
import pickle
import subprocess
import sys

import pytest
from support import DEADLINE, wait_until

import slotbag


def await_end(run_dir):
    wait_until(lambda: not os.listdir(run_dir / "pools"))


def send(pool, text):
    with pool.borrow() as lease:
        lease.data[: len(text)] = text
        lease.send("q", len(text))


def test_each_pool_without_a_name_is_new_and_goes_when_dropped(run_dir):
    first, second = (slotbag.Pool(slots=1, size=8, queues="q") for _ in range(2))
    send(first, b"frame")
    assert first.name != second.name
    assert (first.counts().queued, second.counts().queued) == (1, 0)
    first.close()
    del second
    await_end(run_dir)


def test_a_pool_without_a_name_needs_settings_and_cannot_last():
    with pytest.raises(TypeError, match="needs a name"):
        slotbag.Pool()
    with pytest.raises(ValueError, match="always temporary"):
        slotbag.Pool(slots=1, temporary=False)
    slotbag.Pool(slots=1, temporary=True).close()


def test_a_pool_whose_opening_is_interrupted_goes(run_dir, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(slotbag.Pool, "_open", interrupt)
    with pytest.raises(KeyboardInterrupt):
        slotbag.Pool(slots=1)
    await_end(run_dir)


def receive_once_told(pool, pipe):
    pipe.recv()
    with pool.recv("q", DEADLINE) as lease:
        pipe.send(bytes(lease.data))


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_child_has_it_although_its_parent_closes_it_at_once(run_dir, method):
    context = multiprocessing.get_context(method)
    ours, theirs = context.Pipe()
    with slotbag.Pool(slots=1, size=8, queues="q") as pool:
        send(pool, b"frame")
        child = context.Process(target=receive_once_told, args=(pool, theirs))
        child.start()
    theirs.close()
    ours.send(None)
    assert ours.recv() == b"frame"
    child.join()
    await_end(run_dir)


@pytest.mark.parametrize("name", [None, "named"])
def test_a_pickle_of_one_that_has_gone_finds_no_other(run_dir, name):
    with slotbag.Pool(name, slots=1, temporary=True) as pool:
        pickled = pickle.dumps(pool)
        pickle.loads(pickled).close()
    with pytest.raises(FileNotFoundError, match="temporary pool .* has gone"):
        pickle.loads(pickled)
    await_end(run_dir)
    with slotbag.Pool(pool.name, slots=1, temporary=True), pytest.raises(FileNotFoundError):
        pickle.loads(pickled)


def test_a_new_run_gets_nothing_from_one_that_was_just_killed(start):
    settings = {"slots": 1, "size": 8, "queues": "q", "temporary": True}
    program = f"""if True:
        import slotbag, signal
        pool = slotbag.Pool("frames", **{settings})
        pool.borrow().send("q")
        print(flush=True)
        signal.pause()"""
    last = start(sys.executable, "-c", program, stdout=subprocess.PIPE)
    assert last.stdout.readline()
    last.kill()
    with slotbag.Pool("frames", **settings) as pool:
        assert pool.counts().queued == 0


def test_whoever_still_has_its_file_keeps_none_of_its_memory(run_dir):
    with slotbag.Pool(slots=4, size="1M") as pool:
        data = os.open(run_dir / "pools" / f"{pool.name}.data", os.O_RDONLY)
        assert os.fstat(data).st_blocks * 512 >= 4 << 20
    await_end(run_dir)
    assert os.fstat(data).st_blocks == 0
    os.close(data)


def test_managing_a_pool_runs_no_program(pool, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(subprocess, "Popen")
        pool.set(slots=3, leak_after=60)
        with pool.borrow():
            assert pool.counts()[:3] == (3, 2, 1)
        with pytest.raises(ValueError, match="cannot change"):
            pool.set(size=1)
        with pytest.raises(ValueError, match="nothing to set"):
            pool.set()
        with slotbag.Pool("one"), pytest.raises(OSError) as caught:
            pool.destroy()
        assert caught.value.errno == errno.EBUSY and not pool.closed
        pool.destroy()
        with pytest.raises(ValueError, match="closed"):
            pool.counts()
        with pytest.raises(FileNotFoundError):
            slotbag.destroy("one")


def test_none_takes_a_setting_back_to_its_default(pool):
    pool.set(description="frames", max_depth={"first": 1})
    assert pool.status()["description"] == "frames"
    pool.set(description=None, max_depth={})
    assert not pool.status().get("description")
    with pytest.raises(FileExistsError, match="no max_depth"):
        slotbag.Pool("one", slots=1, size=64, queues="first,second", max_depth={"first": 1})


def test_a_pool_never_manages_a_later_one_of_its_name(pool):
    slotbag.destroy("one", force=True)
    with slotbag.Pool("one", slots=1) as later:
        for call in pool.counts, pool.destroy, lambda: pool.set(slots=2):
            with pytest.raises(OSError, match="was destroyed"):
                call()
        assert later.counts().slots == 1
