"""Why an adapter's pool has no connection to lend."""

import re
import time
from typing import Literal

_LOGIN_WORDS = re.compile(
    r"WRONGPASS|NOAUTH|ERR (AUTH|invalid password|Client sent AUTH)|authentication failed"
    r"|no password supplied|role \".*\" (does not exist|is not permitted)|no pg_hba\.conf entry"
)
_LIMIT_WORDS = re.compile("too many (connections for|clients)|connection slots are reserved")


class ConnectError(ConnectionError):
    """A dial or a login failed. `words` are the server's, libpq's or the system's own."""

    def __init__(self, words: str) -> None:
        super().__init__(words)
        self.words = words
        self.is_at_limit = bool(_LIMIT_WORDS.search(words))  # the connections that exist work
        self.reason: Literal["login", "timeout", "other"] = "other"
        if _LOGIN_WORDS.search(words):
            self.reason = "login"
        elif re.search("timed out|timeout expired", words):
            self.reason = "timeout"


class NoAnswer(ConnectError):
    """Our own time for a login ran out, which says nothing to a caller who has more."""


def no_answer(began: float) -> NoAnswer:
    seconds = time.monotonic() - began
    return NoAnswer(f"timed out after {seconds:.1f} s, waiting for the daemon to log in")


def connect_error(error: OSError) -> ConnectError:
    """Drops what the library puts before the cause, and its escapes of line breaks."""
    words = re.sub(r"^pool '[^']*': (cannot lend now \([^)]*\): )?", "", error.strerror or "")
    words = re.sub(r"^the \w+ got the wrong reply: -?", "", words)
    return ConnectError(re.sub(r"(\\x0d)?\\x0a", "\n", words).replace("\\x09", "\t").strip())
