"""The program of docs/how-to/web-site.md, under gunicorn."""

import os
import re
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import pytest
import redis
from postgres_support import database_fixture  # noqa: F401
from support import DEADLINE, SOURCE, wait_until


@pytest.mark.parametrize("options", [["--preload", "--threads=4"], ["--worker-class=gevent"]])
def test_the_site_stays_within_its_limits(database, start, tmp_path, options):
    page = (SOURCE.parents[1] / "docs/how-to/web-site.md").read_text()
    (program,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    (tmp_path / "shop.py").write_text(program)
    database.ask(f"alter role {database.role} connection limit 4")
    path = tmp_path / "redis"
    start("redis-server", "--port", "0", "--unixsocket", path, "--save", "", cwd=tmp_path)
    wait_until(path.exists)
    environment = {**os.environ, "DATABASE_URL": database.conninfo, "REDIS_URL": f"unix://{path}"}
    environment["HOME"] = str(tmp_path)  # for gunicorn's control socket
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address, fd = listener.getsockname(), listener.fileno()
        command = sys.executable, "-m", "gunicorn", "--workers=2", f"--bind=fd://{fd}", *options
        site = start(*command, "shop", cwd=tmp_path, env=environment, pass_fds=[fd])

    def visit(_):
        client = HTTPConnection(*address, timeout=DEADLINE)
        try:
            client.request("GET", "/hello")
            return int(client.getresponse().read())
        finally:
            client.close()

    try:
        with ThreadPoolExecutor(12) as threads:
            assert sorted(threads.map(visit, range(120))) == list(range(1, 121))
        assert visit(None) == 121
    finally:
        site.terminate()
        site.wait()
    assert f'too many connections for role "{database.role}"' not in database.server.log.read_text()
    cache = redis.Redis(unix_socket_path=str(path))
    assert cache.get("visits:/hello") == b"121" and len(cache.client_list()) <= 4 + 1
    cache.connection_pool.disconnect()
