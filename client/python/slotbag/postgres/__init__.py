"""psycopg_pool's interface, with connections that the processes of a host share.

    pool = slotbag.postgres.ConnectionPool("dbname=shop", max_size=4)
    with pool.connection() as conn:
        conn.execute("select 1")
"""

from psycopg_pool import PoolClosed, PoolTimeout, TooManyRequests

from ._async import AsyncConnectionPool
from ._blocking import ConnectionPool

__all__ = ["AsyncConnectionPool", "ConnectionPool", "PoolClosed", "PoolTimeout", "TooManyRequests"]
