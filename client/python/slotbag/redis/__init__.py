"""redis-py connection pools whose connections the processes of a host share.

    client = redis.Redis(connection_pool=slotbag.redis.ConnectionPool(max_connections=4))

A connection goes back for another process to use only if every reply has come and its session is
as it was found. In any doubt it is discarded, and the daemon dials another.
"""

from ._async import AsyncConnectionPool
from ._sync import ConnectionPool

__all__ = ["AsyncConnectionPool", "ConnectionPool"]
