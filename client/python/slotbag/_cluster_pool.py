"""An adapter's pool whose size is one limit for all the hosts of a cluster.

Hosts that came to different names would each have that many connections. So the name leaves out
all that may differ between hosts, such as paths, etcd's endpoints and most of libpq's parameters.
The daemon compares those instead, and so no process gets a connection that was made with others.
"""

import errno
import logging
import re
from collections.abc import Mapping
from typing import Any

from . import _slotbag
from ._adapters import LEAST_LOGIN, SharedPool
from ._login_errors import ConnectError
from ._pool import Pool
from ._settings import ClusterSettings, Setting
from ._signals import raise_if_foreign

CLUSTER_KEYS = tuple(ClusterSettings.__annotations__)

log = logging.getLogger("slotbag")


def take_cluster_settings(options: dict[str, Any]) -> dict[str, Any]:
    """Removes them from the options, and gives those that are not None."""
    return {key: value for key in CLUSTER_KEYS if (value := options.pop(key, None)) is not None}


def log_if_past_timeout(error: BaseException) -> None:
    """For the error from ending a lease. The driver has seen only that the server hung up."""
    if "host_timeout" in str(error):
        log.warning("a connection was closed while in use: %s", error)


def _fitted(settings: Mapping[str, Any], size: int) -> dict[str, Any]:
    return {**settings, "slots": size, "min_idle": min(settings["min_idle"], size)}


class ClusterPool(SharedPool):
    """Its `session` must be the same on every host."""

    _last_warning = ""

    def _identity(self, shown: dict[str, str]) -> object:
        return "cluster"

    def _create(self, settings: Mapping[str, Setting], timeout: float) -> str:
        self._offer_password(timeout)
        for _ in range(2):  # once for this host's pool, and once for the cluster's size
            try:
                return self._create_as_given(settings, timeout)
            except FileExistsError as error:
                found = re.search(r"in its cluster with slots=(\d+)", str(error))
                # A smaller size is within what we ask for, so a deploy can come before the `set`.
                if found and int(found[1]) < int(str(settings["slots"])):
                    settings = _fitted(settings, int(found[1]))
                elif found:
                    raise
                elif not self._leave_if_unused():
                    raise FileExistsError(errno.EEXIST, self._explain(error)) from None
        return self._create_as_given(settings, timeout)

    def _offer_password(self, timeout: float) -> None:
        """A pool outlives its processes, and may have etcd's password from before a deploy."""
        password = self._settings.get("cluster_password")
        if password and 'state="refused"} 1' in self._ask_or_ignore("metrics", timeout):
            self._ask_or_ignore("set", timeout, cluster_password=password)

    def _create_as_given(self, settings: Mapping[str, Setting], timeout: float) -> str:
        try:
            return super()._create(settings, timeout)
        except OSError as error:
            # An outage of etcd is waited out, as a server's is.
            if error.errno == errno.EHOSTUNREACH and "not installed" not in str(error):
                raise ConnectError(error.strerror or "") from None
            raise

    def _leave_if_unused(self) -> bool:
        """So that a deploy may change the parameters that are not in the name."""
        try:
            _slotbag.destroy(self.name, False, True)
        except OSError as error:
            raise_if_foreign(error)
            return False
        return True

    @staticmethod
    def _explain(error: OSError) -> str:
        return (
            f"{error.strerror}. In a cluster, the processes of a host that share a pool must give "
            "the same parameters; stop the others, or give this one a name of its own"
        )

    def _join_and_adjust(self, remark: str, timeout: float | None) -> Pool:
        pool = self._join()
        try:
            remark = self._log_in(timeout)  # until we had joined, another could replace the pool
            size = pool.counts().slots
            self._warn_of_differences(remark, size)
            tuning = self._tuning()
            if any(key in remark for key in tuning):
                tuning["min_idle"] = min(tuning["min_idle"], size)
                self._ask_or_ignore("set", LEAST_LOGIN, **tuning)  # a host lends without etcd too
        except BaseException:
            pool.close()
            raise
        return pool

    def _warn_of_differences(self, remark: str, size: int) -> None:
        if size != self._settings["slots"]:
            remark = (
                f"pool '{self.name}' has {size} connections in its cluster, and not the "
                f"{self._settings['slots']} that this process asks for; "
                f"`slotbag set {self.name} --slots N` changes that for all hosts"
            )
        elif "host_timeout" not in remark:
            return
        if remark != self._last_warning:
            self._last_warning = remark
            log.warning("%s", remark)

    def _why_none_free(self) -> str:
        shortage = self._ask_or_ignore("shortage", LEAST_LOGIN)
        return "; ".join(filter(None, [shortage, self._holders()]))

    def resize(self, size: int) -> None:
        """For all hosts."""
        self._change("set", {"slots": size})


def adapters_pool(product: str, **arguments: Any) -> SharedPool:
    return (ClusterPool if "cluster" in arguments else SharedPool)(product, **arguments)
