"""Keeping secrets, such as the values of secret variables, out of text that leaves the worker."""

import json
import os
import re

_SECRET_NAME = re.compile(
    r"TOKEN(?!I[SZ]ER)|SECRET|PASSW|CREDENTIAL|AUTH(?!OR(_|$))|(^|_)KEY($|_)|APIKEY"
    r"|OTLP_\w*HEADERS",
    re.IGNORECASE,
)
# The text may be JSON and must stay so, which is why no secret below takes in a double quote.
_QUOTE = r"""\\?['"]"""
_PASSWORD = r"""(?![,:}\]])[^\s'"\\]+"""
_KEY = r"(?!\d+\b)[\w.~+/%=-]{8,}"
_RANDOM_KEY = r"(?=[\w.~+/%=-]{0,40}\d)(?!\d+\b)[\w.~+/%=-]{16,}"
_KEY_NAME = (
    r"(?:(?:access|account|api|auth|hf|private|refresh|secret|security|session)[_-]?(?:token|key)"
    r"|secret|signature|credential)"
)
_TOKEN = r"(?<!pad_|eos_|bos_|unk_|sep_|cls_)(?<!mask_)token"
_KEY_WORDS = "token key secret signature credential"
# Errors quote the request with its URL and headers, the connection string, or the command line.
# Each row has the words without which it cannot match, what comes before a secret, and the secret.
_AFTER_A_NAME = [
    (words.split(), re.compile(f"({before}){secret}", re.IGNORECASE))
    for words, before, secret in [
        ("@", r"""://[^/\s:@'"\\]*:""", r"""[^/\s"]+(?=@)"""),
        ("@", r"://", r"[\w-]{20,}(?=@)"),
        ("passw", rf"passw(?:or)?d(?:(?:{_QUOTE})?\s?[=:]\s?{_QUOTE}|=)", _PASSWORD),
        ("--passw", r"--passw(?:or)?d(?:', '| (?=\S{6}))", _PASSWORD),
        (_KEY_WORDS, rf"{_KEY_NAME}(?:{_QUOTE})?\s?[=:]\s?{_QUOTE}", _KEY),
        ("=", rf"(?:{_KEY_NAME}|{_TOKEN}|[?&][\w-]{{0,30}}(?:key|sig))=(?:{_QUOTE})?", _KEY),
        ("bearer", r"\bBearer ", _KEY),
        ("authorization", rf"authorization(?:{_QUOTE})?: (?:{_QUOTE})?(?:Basic|Token) ", _KEY),
        (
            f"{_KEY_WORDS} password authorization",
            rf"(?:{_KEY_NAME}|{_TOKEN}|password|authorization)(?::? |', '|{_QUOTE}: {_QUOTE})",
            _RANDOM_KEY,
        ),
        ("/services/t", r"/services/T\w{6,12}/B\w{6,12}/", _KEY),  # Slack's webhooks
    ]
]
_KNOWN_KEY = re.compile(
    r"\b(?:(?:hf_|gh[opsu]_|sk-|AKIA|ASIA)[A-Za-z0-9]{16,}[\w-]*"
    r"|(?:sk-(?:proj|ant)-|github_pat_|glpat-|xox[abp]-|AIza)[\w-]{16,}"
    r"|(?<!-)eyJ[\w-]{8,4000}\.eyJ[\w.-]+)"
)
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
    # A search for a word is much quicker than a pattern, and both hold the GIL.
    lower = text.lower()
    for words, pattern in _AFTER_A_NAME:
        if any(word in lower for word in words):
            text = pattern.sub(r"\1<hidden>", text)
    return _KNOWN_KEY.sub("<hidden>", text)
