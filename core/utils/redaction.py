"""Keeps keys and passwords out of log files, trackers, model cards and what is quoted from a server."""

import json
import os
import re
from typing import Any
from urllib.parse import unquote

HIDDEN = "***"
SHORTEST_SECRET = 6  # a shorter value, such as `1` or `false`, is a setting, and would match ordinary text

_SECRET_VARIABLE = re.compile(r"(^|_)(API_?KEY|KEY|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|AUTH)(_ID)?$", re.I)
_SECRET_SETTING = r"(?:api[_-]?key|(?:access|auth|hf)[_-]token|secret|password)"
# The name of a field among the user's own settings, such as those of `data.chat_template_kwargs`.
_SECRET_FIELD = re.compile(
    r"secret|passw|credential|auth|(api|access|private).?key|^(key|(hf|api|access).?token|token)$", re.I
)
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
    """Marks an environment variable as holding a key."""
    _named_variables.add(name)


def _secrets_in_environment() -> list[str]:
    """Returns the keys and passwords that the environment holds. The longest come first, since one may hold another."""
    secrets = set()
    for name, value in os.environ.copy().items():
        if name in _named_variables or _SECRET_VARIABLE.search(name):
            secrets |= {value.strip(), json.dumps(value.strip())[1:-1]}
        for password in _URL_PASSWORD.findall(value):
            secrets |= {password, unquote(password)}
    return sorted((secret for secret in secrets if len(secret) >= SHORTEST_SECRET), key=len, reverse=True)


def without_keys(text: str) -> str:
    """Returns the text without the keys and passwords that the environment holds."""
    for secret in _secrets_in_environment():
        text = text.replace(secret, HIDDEN)
    return text


def redacted(text: str) -> str:
    """Returns the text without the environment's keys, the logins of URLs, and whatever has the form of a key."""
    text = without_keys(text)
    for form in _SECRET_FORMS:
        text = form.sub(rf"\g<1>{HIDDEN}", text)
    return text


def is_secret_field(name: object) -> bool:
    return _SECRET_FIELD.search(str(name).split(".")[-1]) is not None


def redacted_settings(value: Any, name: object = "") -> Any:
    """Returns a tree of settings with each text redacted, or hidden whole if its `name` is that of a key."""
    if isinstance(value, dict):
        return {field: redacted_settings(item, field) for field, item in value.items()}
    if isinstance(value, list | tuple):
        return [redacted_settings(item, name) for item in value]
    if isinstance(value, str):
        return HIDDEN if is_secret_field(name) else redacted(value)
    return value
