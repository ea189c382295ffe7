"""The options of redis-py's pools, as settings of a shared pool. None is silently ignored."""

import functools
import inspect
import math
import os
import queue
import ssl
import warnings
from typing import Any

from .._adapters import SharedPool
from .._cluster_pool import adapters_pool
from .._pool import Pool

DEFAULT_SIZE = 16
MOST_CONNECTIONS = 4096  # in any pool
DAEMONS_TIMEOUT = 5  # the default of connect_timeout

# The first user of a connection applies these for all, so each combination has a pool of its own.
_LOGIN = ("db", "username", "password", "client_name")
_LABELS = ("lib_name", "lib_version", "driver_info")
FIXED = ("host", "port", "path", "protocol", *_LOGIN)

_REFUSED = {
    "cache": "invalidations would reach other processes",
    "cache_config": "invalidations would reach other processes",
    "cache_factory": "invalidations would reach other processes",
    "credential_provider": "sessions may differ",
    "event_dispatcher": "no events are sent",
    "redis_connect_func": "sessions may differ",
    "socket_type": "the daemon chooses among a name's addresses",
}
_TLS_FILES = {
    "ssl_ca_certs": "tls_ca_file",
    "ssl_certfile": "tls_cert_file",
    "ssl_keyfile": "tls_key_file",
}


def refuse_unshareable(options: dict[str, Any]) -> None:
    for key, reason in _REFUSED.items():
        if (value := options.pop(key, None)) is not None and value != 0:
            raise ValueError(f"with {key}, connections cannot be shared: {reason}")
    if options.pop("queue_class", queue.LifoQueue).__name__ != "LifoQueue":
        raise ValueError("with queue_class, connections cannot be shared: the pool has the queue")
    if getattr(options.pop("maint_notifications_config", None), "enabled", None) is True:
        raise ValueError(
            "with maint_notifications_config, connections cannot be shared: "
            "notifications would reach other processes"
        )


@functools.cache
def without_notifications(stock_pool: type) -> dict[str, Any]:
    """Recent versions ask for them with RESP3, unless told not to."""
    if "maint_notifications_config" not in inspect.signature(stock_pool).parameters:
        return {}
    from redis.maint_notifications import MaintNotificationsConfig  # type: ignore[import]

    return {"maint_notifications_config": MaintNotificationsConfig(enabled=False)}


def for_connection(options: dict[str, Any]) -> dict[str, Any]:
    """Those that are not about dialling a Unix socket or TLS."""
    return {k: v for k, v in options.items() if k != "path" and not k.startswith("ssl_")}


def _tls_settings(options: dict[str, Any], stock: Any) -> dict[str, Any]:
    given = {key: value for key, value in options.items() if key.startswith("ssl_")}
    settings: dict[str, Any] = {
        setting: os.path.abspath(path)
        for key, setting in _TLS_FILES.items()
        if (path := given.pop(key, None))
    }
    if password := given.pop("ssl_password", None):
        password = password() if callable(password) else password
        settings["tls_key_password"] = password if isinstance(password, str) else password.decode()
    for key, value in given.items():
        if value and key not in ("ssl_cert_reqs", "ssl_check_hostname"):
            raise ValueError(f"with {key}, connections cannot be shared: it has no tls_ setting")
    if options.get("socket_keepalive_options"):
        raise ValueError("with TLS and socket_keepalive_options, connections cannot be shared")
    # The stock connection has this version's defaults.
    checks = getattr(stock, "ssl_context", stock)
    verifies = checks.cert_reqs != ssl.CERT_NONE
    return {**settings, "tls_verify": verifies, "tls_check_host": bool(checks.check_hostname)}


@functools.lru_cache(maxsize=16)
def _shared_pool(run_dir: str | None, **arguments: Any) -> SharedPool:
    """Django makes a pool object for each thread or request, and these need not each join."""
    return adapters_pool("redis", **arguments)


def pool_for(
    options: dict[str, Any], stock: Any, size: int | None, tls: bool, cluster: dict[str, Any]
) -> SharedPool:
    """`stock` is a connection that redis-py made from the options, and that never connects."""
    if size is not None and (not isinstance(size, int) or size < 0):
        raise ValueError("max_connections must be a positive integer")
    if path := getattr(stock, "path", None):
        server = os.path.abspath(path)
        connect = f"unix:{server}"
    else:
        host = stock.host or "localhost"
        host = host.lower() if cluster else host
        server = f"[{host}]:{stock.port}" if ":" in host else f"{host}:{stock.port}"
        connect = f"{'rediss' if tls else 'tcp'}://{server}"
    keepalive = options.get("socket_keepalive_options") or {}
    protocol = int(getattr(stock, "protocol", None) or 2)
    session = bool(stock.password), stock.client_name or "", protocol
    # These change no reply, and may differ between hosts, as in the middle of an upgrade.
    details = () if cluster else (
        [(key, options[key]) for key in _LABELS if key in options],
        sorted((int(option), value) for option, value in keepalive.items()),
    )
    connect_timeout = getattr(stock, "socket_connect_timeout", None) or stock.socket_timeout
    if connect_timeout and tls:
        connect_timeout = max(connect_timeout, 1)  # which includes starting the connector
    return _shared_pool(
        os.environ.get("SLOTBAG_DIR"),
        server=server,
        database=str(stock.db or 0),
        user=stock.username or "",
        session=repr(session + details),
        size=min(size or DEFAULT_SIZE, MOST_CONNECTIONS),
        connect=connect,
        # A login is a dial and then a ping, and the daemon gives each its connect_timeout.
        login_timeout=stock.socket_timeout or 2 * (connect_timeout or DAEMONS_TIMEOUT) + 1,
        connect_timeout=f"{math.ceil(connect_timeout * 1000)}ms" if connect_timeout else None,
        # The daemon has no password, so any reply shows that the server is there.
        ping_send=r"*1\r\n$4\r\nPING\r\n",
        ping_expect="*",
        **(_tls_settings(options, stock) if tls else {}),
        **cluster,
    )


def existing_pool(
    pool: Pool | str, options: dict[str, Any], size: int | None, tls: bool
) -> SharedPool:
    changed = [key for key in (*_LOGIN, "socket_keepalive_options") if options.get(key)]
    if int(options.get("protocol") or 2) != 2:
        changed.append("protocol")
    if changed:
        raise ValueError(
            f"{changed[0]} would carry over to the pool's other users; "
            "set it in the pool's handshake, or leave `pool` out"
        )
    if tls:
        raise ValueError("with `pool`, set TLS in that pool's settings, or leave `pool` out")
    given = {**options, "max_connections": size}
    for key in "host", "port", "path", "socket_connect_timeout", "max_connections":
        if given.get(key):
            message = f"{key} has no effect, since the pool's own settings decide it"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
    return SharedPool.of(pool)
