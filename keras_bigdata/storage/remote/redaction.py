"""Keeping the secrets in a URL out of everything that is shown or stored."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

_URL = re.compile(r"(\w[\w+.-]+::)*[a-zA-Z][\w+.-]+://")
# In abfs://container@account, what comes before the @ is no secret.
_LOGIN = re.compile(r"(?<=http://)[^/\s]*@|(?<=https://)[^/\s]*@|(?<=://)[^/\s:]*:[^/\s]*@")
# Elsewhere than on the web, a question mark may be part of a pattern or a name.
_QUERY = re.compile(r"""\?[^\s/='"]*=[^\s'"]*""")
_SIGNATURE = re.compile(
    r"(x-(amz|goog|oss)-[\w-]+|awsaccesskeyid|googleaccessid|key-pair-id|policy|signature|expires|(access_)?token"
    r"|sig|s[etpvr]|spr|srt|ss|sip|sk\w{1,3})=.*",
    re.IGNORECASE,
)
_SECRET_OPTION = re.compile(
    "key|secret|token|pass|auth|credential|cookie|connection_string|sas", re.IGNORECASE
)


def is_url(text: Any) -> bool:
    return isinstance(text, str) and _URL.match(text) is not None


def is_web(url: str) -> bool:
    return url[:8].lower().startswith(("http://", "https://"))


def origin_of(url: str) -> str:
    """A URL up to its bucket or host."""
    scheme, mark, rest = url.partition("://")
    return scheme + mark + re.split("[/?]", rest)[0]


def has_broken_login(url: str) -> bool:
    """Whether a password has a sign that ends the host, so that no parser can tell where the secret lies."""
    rest = url.partition("://")[2]
    return "@" in rest and re.fullmatch(r"[^:@\[]*:[^@]*[^@\d][^@]*", re.split("[/?#]", rest)[0]) is not None


def redacted(text: str) -> str:
    """A URL, or a message that quotes some, without logins and queries."""
    return _QUERY.sub("", _LOGIN.sub("", text.partition("?")[0] if is_web(text) else text))


def unsigned(url: str) -> str:
    """What stays the same when a URL is signed again. The rest of a query may say which file is meant."""
    base, _, query = url.partition("?")
    return "&".join(
        [_LOGIN.sub("", base), *(p for p in query.split("&") if p and not _SIGNATURE.fullmatch(p))]
    )


def scrubbed(message: str, options: Mapping[str, Any]) -> str:
    """Another library's message, without the secrets of any URL in it or of the `storage_options`."""
    for secret in _secrets(options):
        message = message.replace(secret, "***")
    return _QUERY.sub("", _LOGIN.sub("", message))


def _secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str) and len(value) > 3 and _SECRET_OPTION.search(str(name)):
            # A token with a stray line break is quoted with that escaped.
            yield from filter(None, map(str.strip, value.splitlines()))
