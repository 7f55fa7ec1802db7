"""Keeping secrets, such as the values of secret variables, out of text that leaves the worker."""

import json
import os
import re

_SECRET_NAME = re.compile(
    r"TOKEN|SECRET|PASSW|CREDENTIAL|AUTH|(^|_)KEY($|_)|APIKEY|OTLP_\w*HEADERS", re.IGNORECASE
)
_PASSWORD_IN_URL = re.compile(r"(://[^/\s:@]+:)[^/\s@]+@")
# Errors of HTTP clients quote the request, with its signed URL or its header.
_NAMED_VALUE = re.compile(
    r"(?i)((?:(?:access|auth|api|secret|security|session)[_-]?(?:token|key)|password|passwd"
    r"|secret|signature|credential)\\?['\"]?\s?[=:]\s?\\?['\"]|[?&][\w-]{0,30}(?:token|key|sig"
    r"|signature|credential)=|\b\w{0,30}(?:token|api_?key|password|secret)=['\"]?|\bBearer )"
    r"(?!\d+\b)[\w.~+/%=-]{8,}"
)
_KNOWN_KEY = re.compile(r"\b(?:hf_|gh[pos]_|sk-|AKIA)[A-Za-z0-9]{16,}[\w-]*")
# Shorter values are switches and counts, such as TOKENIZERS_PARALLELISM=false.
_MIN_LENGTH = 6

tokens: set[str] = set()
"""The job's own, from ``--token-file``."""


def hide(text: str) -> str:
    values = {value for name, value in os.environ.items() if _SECRET_NAME.search(name)}
    values |= tokens
    for value in sorted((v for v in values if len(v) >= _MIN_LENGTH), key=len, reverse=True):
        if not value.isdecimal():  # inside JSON it may be a number
            for spelling in {value, json.dumps(value, ensure_ascii=False)[1:-1]}:
                text = text.replace(spelling, "<hidden>")
    text = _KNOWN_KEY.sub("<hidden>", _NAMED_VALUE.sub(r"\1<hidden>", text))
    return _PASSWORD_IN_URL.sub(r"\1<hidden>@", text)
