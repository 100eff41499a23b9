"""Keeping secrets out of the run folder."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

HIDDEN = "[redacted]"
_SHORTEST = 6  # anything shorter would be found all over ordinary text
_VARIABLE = re.compile(
    r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|APIKEY|(API|ACCESS|PRIVATE)_KEY)(_|$)"
    r"|(_KEY|_PASS|_PWD|_PAT|_AUTH|PASSWORD|TOKEN|SECRET)$",
    re.IGNORECASE,
)
_FLAG = re.compile(r"(^|[-_.])((?<!pad.|eos.|bos.|unk.)token|secret|password|(api|access|secret|wandb)[-_]?key)$", re.I)
_URL_PASSWORD = re.compile(r"://[^/\s:@]*:([^/\s@]+)@")


def find_secrets(variables: Mapping[str, str], args: list[str]) -> set[str]:
    """The values of secret-looking variables and flags, and the passwords in URLs."""
    found = {value for name, value in variables.items() if _VARIABLE.search(name) and not value.startswith("/")}
    for arg, following in zip(args, [*args[1:], ""], strict=False):
        name, equals, value = arg.partition("=")
        if _FLAG.search(name) and (equals or (name.startswith("-") and not following.startswith("-"))):
            found.add(value if equals else following)
    found.update(*map(_URL_PASSWORD.findall, [*variables.values(), *args]))
    return {value for value in found if not re.fullmatch(r"(?i)[\d.]{0,5}|true|false|none|yes|no", value)}


class Redactor:
    """Different secrets get different numbers, so that configs that differ only in one stay apart."""

    def __init__(self, secrets: Iterable[str]) -> None:
        self._labels = {secret: f"[redacted {n}]" for n, secret in enumerate(dict.fromkeys(secrets), 1)}

    def record(self, value: Any) -> Any:
        """A copy of a JSON value."""
        if isinstance(value, dict):
            return {key: self.record(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.record(item) for item in value]
        if isinstance(value, str):
            name, equals, rest = value.partition("=")
            return self._labels.get(value) or (
                name + equals + self._labels[rest] if rest in self._labels else self.text(value)
            )
        return self._labels.get(str(value), value)

    def text(self, text: str) -> str:
        for secret in sorted(self._labels, key=len, reverse=True):
            if len(secret) >= _SHORTEST:
                for form in (secret, json.dumps(secret)[1:-1], repr(secret)[1:-1]):
                    text = text.replace(form, HIDDEN)
        return text
