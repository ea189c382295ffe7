"""Which ends of a received lease finish with its message, and which put it back."""

import asyncio
import contextlib
import functools
import itertools
import os
import signal
import sys

import pytest
from message_support import drain, send
from support import output_of, run_python

import slotbag


@pytest.fixture
def pool(run_dir):
    with slotbag.Pool("ends", slots=3, size=8, queues="q", redeliver=1) as opened:
        yield opened


def test_leaving_a_generator_early_is_a_normal_end(pool):
    def frames():
        while True:
            with pool.recv("q") as lease:
                yield lease.data[0]

    send(pool, 1, 2)
    for number in frames():
        break
    assert (number, drain(pool)) == (1, [(2, False)])


def test_a_task_that_is_abandoned_at_its_work_has_failed(pool):
    @contextlib.contextmanager
    def received():
        with pool.recv("q"):
            yield

    async def in_block():
        with pool.recv("q"):
            await asyncio.sleep(0)

    async def in_async_block():
        async with pool.recv_async("q"):
            await asyncio.sleep(0)

    async def in_wrapped_block():
        with received():
            await asyncio.sleep(0)

    async def in_loop():
        async for _ in pool.messages("q"):
            await asyncio.sleep(0)

    for work in in_block, in_async_block, in_wrapped_block, in_loop:
        send(pool, 1)
        work().send(None)
        assert drain(pool) == [(1, True)]


@pytest.mark.parametrize("frames", ["enumerate(pool.messages('q'))", "received()"])
@pytest.mark.parametrize("leave, left", [("break", []), ("1 / 0", [(1, True)])])
def test_an_iterator_that_lasts_until_a_crash_keeps_its_message(pool, frames, leave, left):
    send(pool, 1)
    program = f"""if True:
        import slotbag
        pool = slotbag.Pool("ends")
        def received():
            with pool.recv("q"):
                yield
        frames = {frames}
        for _ in frames:
            {leave}"""
    assert run_python("-c", program).returncode == len(left)
    assert drain(pool) == left


def test_only_a_successful_exit_is_a_normal_end(pool):
    for code, is_normal in (0, True), (None, True), (1, False), ("0", False), (1 << 70, False):
        send(pool, 1)
        with pytest.raises(SystemExit), pool.recv("q"):
            sys.exit(code)
        assert drain(pool) == ([] if is_normal else [(1, True)])


def stop(number, frame):
    del number, frame
    sys.exit(0)


def stop_once(*arguments):
    signal.signal(arguments[0], signal.SIG_DFL)
    sys.exit()


@pytest.mark.parametrize("handler", [stop, stop_once, functools.partial(stop_once)])
def test_an_exit_from_a_signal_handler_keeps_the_message(pool, handler):
    def in_block():
        with pool.recv("q"):
            signal.raise_signal(signal.SIGUSR1)

    def in_loop():
        for _ in pool.messages("q"):
            signal.raise_signal(signal.SIGUSR1)

    for work in in_block, in_loop:
        send(pool, 1)
        previous = signal.signal(signal.SIGUSR1, handler)
        with pytest.raises(SystemExit):
            work()
        signal.signal(signal.SIGUSR1, previous)
        assert drain(pool) == [(1, True)]


def test_a_block_keeps_a_failed_message_that_came_through_a_generator(pool):
    send(pool, 1, 2)
    with pytest.raises(KeyError):
        for lease in (each for each in pool.messages("q")):
            with lease:
                if lease.data[0] == 2:
                    raise KeyError
    assert drain(pool) == [(2, True)]


def around_loop(pool):
    for lease in pool.messages("q"):
        yield lease


def around_block(pool):
    while True:
        with pool.recv("q") as lease:
            yield lease


def like_tqdm(pool):
    try:
        yield from around_loop(pool)
    finally:
        pool.counts()


WRAPPERS = [around_loop, around_block, like_tqdm, lambda pool: (it for it in pool.messages("q")),
            lambda pool: map(lambda it: it, pool.messages("q")), lambda pool: pool.messages("q")]


def in_loop(leases, work):
    for lease in leases():
        if work(lease):
            break


def in_guarded_loop(leases, work):
    for lease in leases():
        try:
            with contextlib.nullcontext():
                if work(lease):
                    return
        except OSError:
            pass


def from_variable(leases, work):
    kept = iter(leases())
    for lease in kept:
        if work(lease):
            break


def in_later_stage(leases, work):
    def stage():
        for lease in leases():
            yield work(lease)

    for _ in stage():
        break


def in_expression(leases, work):
    any(work(lease) for lease in leases())


def in_comprehension(leases, work):
    [work(lease) for lease in itertools.islice(leases(), 1)]


def by_next(leases, work):
    kept = iter(leases())
    work(next(kept))


def closed_by_block(leases, work):
    with contextlib.closing(lease for lease in leases()) as kept:
        work(next(kept))


def closed_finally(leases, work):
    kept = (lease for lease in leases())
    try:
        work(next(kept))
    finally:
        kept.close()


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("consume", [in_loop, in_guarded_loop, from_variable, in_later_stage,
                                     in_expression, in_comprehension, by_next, closed_by_block,
                                     closed_finally])
def test_a_failure_is_told_from_an_early_end_through_any_wrapper(pool, wrapper, consume):
    leases = functools.partial(wrapper, pool)
    send(pool, 1)
    consume(leases, lambda lease: lease.data[0])
    assert (drain(pool), pool.counts().held) == ([], 0)

    send(pool, 2)
    with contextlib.suppress(ZeroDivisionError):
        consume(leases, lambda lease: lease.data[0] / 0)
    assert drain(pool) == [(2, True)]

    send(pool, 3)
    try:
        consume(leases, lambda lease: lease.data[0] / 0)
    except ZeroDivisionError as error:
        assert error.args
    assert drain(pool) == [(3, True)]


@pytest.mark.parametrize("collect", [list, lambda leases: [(n, it) for n, it in enumerate(leases)]])
def test_collecting_unread_messages_is_stopped_before_it_empties_the_queue(pool, collect):
    pool.set(slots=4)
    send(pool, 1, 2, 3, 4)
    pool.finish("q")
    with pytest.raises(RuntimeError, match="use recv"):
        collect(pool.messages("q"))
    pool.reopen("q")
    assert [number for number, _ in drain(pool)] == [3, 4]


@pytest.mark.parametrize("wrapper", WRAPPERS[2:])
def test_messages_may_be_counted_unread(pool, wrapper):
    pool.set(slots=9)
    send(pool, *range(9))
    pool.finish("q")
    assert sum(1 for _ in enumerate(wrapper(pool))) == 9


def test_a_batch_is_finished_with_or_put_back_together(pool):
    send(pool, 1, 2)
    with pytest.raises(KeyError), slotbag.Leases() as batch:
        batch += pool.recv("q"), pool.recv("q")
        raise KeyError
    assert sorted(drain(pool)) == [(1, True), (2, True)]


def test_a_failure_counts_and_needs_no_daemon(pool):
    send(pool, 1)
    daemon = slotbag.status()["daemon"]["pid"]
    os.kill(daemon, signal.SIGSTOP)
    try:
        for again in False, True:
            with pytest.raises(KeyboardInterrupt), pool.recv("q", timeout=0) as lease:
                assert lease.redelivered == again
                view = lease.data
                raise KeyboardInterrupt
        assert (view[0], drain(pool)) == (1, [])
        assert [number for number, _ in drain(pool, "q.dead")] == [1]
    finally:
        os.kill(daemon, signal.SIGCONT)


def test_put_back_goes_to_the_head_and_counts_only_as_a_failure(pool):
    send(pool, 1, 2)
    for failed in False, False, False, True, True:
        with pool.recv("q", timeout=0) as lease:
            assert lease.data[0] == 1
            lease.put_back(failed=failed)
    assert drain(pool) == [(2, False)]
    assert len(drain(pool, "q.dead")) == 1


def test_only_a_message_can_be_put_back(pool):
    with pool.borrow() as lease:
        with pytest.raises(ValueError, match="not received"):
            lease.put_back()
        lease.data[0] = 1


def test_a_message_that_is_held_as_its_pool_closes_is_put_back(pool):
    send(pool, 1)
    program = "import slotbag\nwith slotbag.Pool('ends') as pool: view = pool.recv('q').data"
    output_of(run_python("-c", program))
    assert drain(pool) == [(1, True)]
