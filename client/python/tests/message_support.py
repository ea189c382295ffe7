"""Numbered messages, in a pool that has the queue "q"."""


def send(pool, *numbers):
    for number in numbers:
        with pool.borrow(timeout=0) as lease:
            lease.data[0] = number
            lease.send("q")


def drain(pool, queue="q"):
    received = []
    try:
        while True:
            with pool.recv(queue, timeout=0) as lease:
                received.append((lease.data[0], lease.redelivered))
    except TimeoutError:
        return received
