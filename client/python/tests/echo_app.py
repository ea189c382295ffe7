"""For gunicorn. /WORD asks Redis to echo the word; /stall/WORD first leaves a reply owing."""

import os

import redis

import slotbag.redis

client = redis.Redis(
    connection_pool=slotbag.redis.ConnectionPool.from_url(
        os.environ["REDIS_URL"], max_connections=2, timeout=None
    )
)
client.ping()  # so that the workers inherit a connection


def application(environ, start_response):
    *stall, word = environ["PATH_INFO"].strip("/").split("/")
    with client.pipeline(transaction=False) as commands:
        if stall:
            commands.rpush("stalled", os.getpid()).blpop(f"gate-{word}")
        reply = commands.echo(word).execute()[-1]
    start_response("200 OK", [("Content-Length", str(len(reply)))])
    return [reply]
