"""What an adapter's pool is called in status."""

import hashlib
import re


def name_of(product: str, server: str, database: str, user: str, identity: object) -> str:
    """Whatever is cut short or left out of the readable part is still in the digest."""
    host, port = re.findall(r"^(.*?)(:\d+)?$", server, re.DOTALL)[0]
    host = host[-16:] if host.startswith("/") else host[:16]
    parts = [product[:8], host + port[:6], database[:10], user[:8]]
    words = [re.sub(r"[^A-Za-z0-9]+", "_", part).strip("_") for part in parts]
    digest = hashlib.sha256(repr((product, server, database, user, identity)).encode()).hexdigest()
    return "-".join([*filter(None, words), digest[:10]])


def description_of(product: str, server: str, database: str, user: str) -> str:
    text = f"{product} at {server}"
    text += f", database {database}" if database else ""
    text += f", user {user}" if user else ""
    return text.encode(errors="replace")[:255].decode(errors="ignore")
