"""Keeps keys and passwords out of the text that is written to files."""

import os
import re
from urllib.parse import unquote

HIDDEN = "***"
SHORTEST_SECRET = 6  # a shorter value, such as `1` or `false`, is a setting, and would match ordinary text

_SECRET_VARIABLE = re.compile(r"(^|_)(API_?KEY|KEY|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|AUTH)(_ID)?$", re.I)
_SECRET_SETTING = r"(?:api[_-]?key|(?:access|auth|hf)[_-]token|secret|password)"
_URL_PASSWORD = re.compile(r"://[^/\s:@]*:(\S+)@")
# In each, the first group stays and the rest of the match is hidden.
_SECRET_FORMS = [
    re.compile(r"(://)[^/\s]+(?=@)"),
    re.compile(r"([?&][\w-]*(?:key|token|secret|password|sig|signature|credential)=)[^&\s'\"]+", re.I),
    re.compile(rf"({_SECRET_SETTING}['\"]?(?:=|: (?=['\"]))['\"]?)[^\s'\",}}]+", re.I),
    re.compile(r"(\bBearer )[\w.~+/=-]{16,}"),
    re.compile(r"(\bhf_)[A-Za-z0-9]{30,}"),
    re.compile(r"(\bsk-)[\w-]{20,}"),
]

_named_variables: set[str] = set()  # those that a config says hold a key, whatever they are called


def hide_variable(name: str) -> None:
    _named_variables.add(name)


def _secrets_in_environment() -> list[str]:
    """The longest first, since one may hold another."""
    secrets = set()
    for name, value in os.environ.copy().items():
        if name in _named_variables or _SECRET_VARIABLE.search(name):
            secrets.add(value.strip())
        for password in _URL_PASSWORD.findall(value):
            secrets |= {password, unquote(password)}
    return sorted((secret for secret in secrets if len(secret) >= SHORTEST_SECRET), key=len, reverse=True)


def redacted(text: str) -> str:
    """The text without the keys that the environment holds, the logins of URLs, and what has the form of a key."""
    for secret in _secrets_in_environment():
        text = text.replace(secret, HIDDEN)
    for form in _SECRET_FORMS:
        text = form.sub(rf"\g<1>{HIDDEN}", text)
    return text
