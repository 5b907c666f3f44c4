"""A thinking block's signature. Clients hand it back unread, and drop thinking that has none.

It proves nothing and hides nothing. It carries the reasoning that a reply left out, so that the next
turn's prompt can have it with no state on the server.
"""

from __future__ import annotations

from base64 import b64decode, b64encode

MARK = b"reasoning/1:"  # the format's name and version


def sign(omitted: str) -> str:
    return b64encode(MARK + omitted.encode()).decode()


def omitted_reasoning(signature: str) -> str:
    """Empty for a signature that another server made."""
    try:
        data = b64decode(signature, validate=True)
        if not data.startswith(MARK):
            return ""
        return data.removeprefix(MARK).decode()
    except ValueError:
        return ""
