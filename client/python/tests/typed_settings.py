"""For mypy alone, which fails on an `ignore` that is not needed: it must catch each mistake."""

from datetime import timedelta

import slotbag


def use_settings() -> int:
    pool = slotbag.Pool(slots=2, size="6M", queues=["a"], max_depth={"a": 1}, patience=0.5)
    pool.set(leak_after=timedelta(seconds=3), fair="strict", max_idle=None)
    slotbag.Pool(slotz=3)  # type: ignore[call-arg]
    slotbag.Pool(slots=[3])  # type: ignore[arg-type]
    slotbag.Pool(slots=3, fair="stric")  # type: ignore[arg-type]
    pool.set(slots=timedelta(seconds=3))  # type: ignore[arg-type]
    slotbag.Pool("seats", slots=2, cluster="etcd://h", host_timeout=timedelta(seconds=30))
    slotbag.Pool("seats", slots=2, cluster=["h"])  # type: ignore[arg-type]
    return pool.counts().free
