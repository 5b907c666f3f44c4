"""Parsing a request's JSON within the operator's limits on its depth and its number of values."""

from __future__ import annotations

import codecs
import re
from typing import Any

import numpy as np
import orjson

from openai_frontend.errors import InvalidRequest
from openai_frontend.settings.server import LimitSettings

# Tables for `bytes.translate`. The first deletes all but quotes, brackets and commas. The second turns each
# bracket into its change of depth, as a signed byte.
NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
DEPTH_CHANGE = bytes.maketrans(b"[{]},", b"\x01\x01\xff\xff\x00")
# The group matches an escaped backslash or a whole surrogate pair. The rest matches half of a pair.
SURROGATES = re.compile(rb"(\\\\|\\ud[89ab]..\\ud[c-f]..)|\\ud[89a-f]..", re.IGNORECASE)


def parse_json(body: bytes, limits: LimitSettings) -> Any:
    _check_structure(body, limits)
    try:
        return orjson.loads(body)
    except orjson.JSONDecodeError as error:
        has_lone_surrogate = "surrogate" in error.msg
    mended = body.removeprefix(codecs.BOM_UTF8)
    # JavaScript clients cut strings in the middle of an emoji, and would resend them for ever after a 400.
    if has_lone_surrogate and mended.count(b"\\") <= limits.max_json_values:
        mended = SURROGATES.sub(lambda found: found[1] or b"\\ufffd", mended)
    try:
        return orjson.loads(mended)
    except orjson.JSONDecodeError as error:
        raise InvalidRequest(f"The request body is not valid JSON: {error}.") from error


def _check_structure(body: bytes, limits: LimitSettings) -> None:
    """Bound the depth and the number of values before a parser spends memory on them."""
    if len(body) <= limits.max_json_values:
        openings = body.count(b"[") + body.count(b"{")
        if openings <= limits.max_json_depth:
            return
    without_escapes = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = without_escapes.translate(None, NOT_STRUCTURE)
    # A key and its value have at most four quotes. This first bound keeps the split below small.
    _check_values(marks.count(b'"') // 4, limits)
    outside_strings = b"".join(marks.split(b'"')[::2])
    # Each value follows an opening bracket or a comma.
    values = len(outside_strings) - outside_strings.count(b"]") - outside_strings.count(b"}")
    _check_values(values, limits)
    changes = np.frombuffer(outside_strings[: 2 * values].translate(DEPTH_CHANGE), np.int8)
    depth = changes.cumsum(dtype=np.int32).max(initial=0)
    if depth > limits.max_json_depth:
        raise InvalidRequest(
            f"The request body is nested deeper than this server's limit of {limits.max_json_depth} levels.",
            code="limit_exceeded",
        )


def _check_values(values: int, limits: LimitSettings) -> None:
    if values > limits.max_json_values:
        raise InvalidRequest(
            f"The request body holds more than this server's limit of {limits.max_json_values} JSON values.",
            code="limit_exceeded",
        )
