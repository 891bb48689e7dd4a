"""Keeps secrets out of everything that leaves the process.

A secret is known by the name it is given under, by its shape, or by having been seen in a variable
or an argument with a secret's name. In doubt a value is hidden.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import msgspec

from stallwatch._core import wire

T = TypeVar("T")

HIDDEN = "***"
SHORTEST_KNOWN_SECRET = 6  # TOKEN=1 must not hide every 1
# Numbers, ids, names in code and our own words: the server matches them. All else is redacted.
_NOT_TEXT = frozenset({
    "tables", "process_id", "run_id", "shared_run_id", "launcher_id", "project", "node", "cohort",
    "host", "role", "origin", "phase", "device_phase", "operation", "condition", "signal",
    "stopped_by", "world", "request_id", "type", "file", "function",
})  # fmt: skip
_TEXT_LIMITS = (wire.MAX_NAME_CHARS, wire.MAX_LINE_CHARS, wire.MAX_TEXT_CHARS)

_SECRET_NAME = re.compile(
    r"(?:token|secrets?|key|passphrase|passwd|password|credentials?|webhook|cookie|authorization"
    r"|signature)(?![a-z])|(?<![a-z])(?:auth|bearer|creds|dsn|jwt|pass|pat|pw|pwd|sas)(?![a-z])"
)
# A name and what joins it to its value.
_NAMED = re.compile(
    r"""(?x) (?<![\w.-]) (?:
      (-[\w.-]+) (?: \s+ (?!-) | ["'], \s* (?=["'][^-]) )    # --name value, '--name', 'value'
    | (?!pass:)                                              # not "in the backward pass: ..."
      ([\w.-]+) (?: \\?["'] \]? )? \s*                       # name=value, "name": value
      (?: : \s* (?:str|bytes) \s* = | [=:] ) \s*
    )"""
)
_VALUE = re.compile(r"""(?i)(?:(?:bearer|basic|token)\s+)?(?:"[^"]*"?|'[^']*'?|\S+)""")
# In source code, key = cache[name] holds no secret.
_LITERAL = re.compile(r"""(?i)[brfu]{0,2}(?:"[^"]*"?|'[^']*'?)""")
_VALUE_IN_LITERAL = re.compile(r"""[^\s"']+""")
# Or "KeyError: 'x'" would pass for a key and its value.
_CLAUSE_END = re.compile(r"([\r\n]|Error: )")
_SOURCE_IN_TRACEBACK = re.compile(r'(File "[^"\n]+", line \d+, in \S+\n(?:\[\w+\]: ?)?  [^\n]*)')
_URL_PASSWORD = re.compile(r"://[^\s:/@]*:(\S{1,1000})@")
_TOKEN_PREFIX = r"(?:hf_|sk-|gh[opsur]_|github_pat_|glpat-|xox[a-z]-|wandb_v1_|AIza|sw_)"
_BEGUN_SHAPE = re.compile(rf"(?:(?<=://)|\b(?={_TOKEN_PREFIX}|AKIA|ASIA|eyJ))\S{{1,2000}}\Z")
_SHAPES = re.compile(
    rf"""(?x)
      (?<=://) \S{{1,2000}} (?=@)                            # a user and password in a URL
    | (?<=\?) [\w.%-]+ = [^\s"']*                            # a signed URL's query
    | (?<=hooks\.slack\.com/) [^\s"']+ | (?<=/api/webhooks/) [^\s"']+
    | (?<=[Bb]earer\ ) \S+
    | \b {_TOKEN_PREFIX} [\w-]{{16,}}
    | \b (?:AKIA|ASIA) [A-Z0-9]{{16}} \b
    | \b eyJ [\w-]{{8,}} \. [\w-]+ \. [\w-]*                 # a JSON web token
    | -----BEGIN [A-Z ]* PRIVATE\ KEY [\s\S]*? (?:-----END [A-Z ]+ ----- | \Z)
    """
)


def is_secret_name(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return name != "PWD" and _SECRET_NAME.search(words) is not None


def secrets_in(variables: Mapping[str, str], command: Sequence[str]) -> set[str]:
    found = {value for name, value in variables.items() if is_secret_name(name)}
    for word, sent in zip(command, redact_command(command), strict=True):
        if sent.endswith(HIDDEN):
            found.add(word[len(sent) - len(HIDDEN) :])
    for text in (*variables.values(), *command):
        found.update(_URL_PASSWORD.findall(text))
    found |= {line.strip() for secret in found for line in secret.splitlines()}  # as printed
    return {secret for secret in found if len(secret) >= SHORTEST_KNOWN_SECRET}


def redact(text: str, known: Iterable[str] = (), is_source: bool = False) -> str:
    for secret in known:
        text = text.replace(secret, HIDDEN)
    return "".join(
        _hide_in_source(clause) if is_source or number % 2 else _hide_named(clause, _VALUE)
        for number, part in enumerate(_SOURCE_IN_TRACEBACK.split(_SHAPES.sub(HIDDEN, text)))
        for clause in _CLAUSE_END.split(part)
    )


def redact_beginning(text: str, known: Sequence[str]) -> str:
    """For a text that goes on. Its end is held back where it may turn out to be a secret."""
    for secret in known:
        if not text.endswith(secret):  # which may also be the beginning of a longer one
            text = text.replace(secret, HIDDEN)
    ends = [match.start()] if (match := _BEGUN_SHAPE.search(text)) else []
    for secret in known:
        start = text.find(secret[0], max(len(text) - len(secret), 0))
        while start >= 0:
            # Or each number that ends in the secret's first digit would lose it.
            is_chance = len(text) - start < 3 and text[start - 1 : start].isalnum()
            if not is_chance and secret.startswith(text[start:]):
                ends.append(start)
            start = text.find(secret[0], start + 1)
    return redact(text[: min(ends)], known) + "…" if ends else redact(text, known)


def _hide_in_source(code: str) -> str:
    code = _hide_named(code, _LITERAL)
    return _LITERAL.sub(lambda literal: _hide_named(literal[0], _VALUE_IN_LITERAL), code)


def _hide_named(text: str, values: re.Pattern[str]) -> str:
    kept, position = [], 0
    for named in _NAMED.finditer(text):
        is_secret = named.start() >= position and is_secret_name(named[1] or named[2])
        if is_secret and (value := values.match(text, named.end())):
            kept += [text[position : named.end()], HIDDEN]
            position = value.end()
    return "".join(kept) + text[position:]


def redact_command(words: Sequence[str], known: Sequence[str] = ()) -> list[str]:
    sent = []
    for before, word in itertools.pairwise(("", *words)):
        name, equals, _ = word.partition("=")
        follows_secret = re.fullmatch(r"-[\w.-]+", before) and is_secret_name(before)
        if follows_secret and not word.startswith("--"):
            sent.append(HIDDEN)
        elif equals and re.fullmatch(r"[\w.+-]+", name) and is_secret_name(name):
            sent.append(f"{name}={HIDDEN}")  # the whole word, spaces and all
        else:
            sent.append(redact(word, known))
    return sent


_PLAIN = {int, float, bool, type(None)}  # most of a status; each would cost a call


def redact_message(message: T, known: Sequence[str]) -> T:
    """A copy of a wire message, or of any part of one, that may be sent, spooled or printed."""
    texts: dict[tuple[str, bool], str] = {}  # stacks repeat their files and lines

    def copy(value: Any, field: str) -> Any:
        if field in _NOT_TEXT:
            return value
        if field == "command":
            return list(map(_fit, redact_command(value, known), value))
        if isinstance(value, str):
            if (key := (value, field == "source")) not in texts:
                texts[key] = _fit(redact(value, known, is_source=key[1]), value)
            return texts[key]
        if isinstance(value, msgspec.Struct):
            fields = zip(msgspec.structs.astuple(value), value.__struct_fields__, strict=False)
            return type(value)(*[v if type(v) in _PLAIN else copy(v, name) for v, name in fields])
        if isinstance(value, list):
            return [copy(item, field) for item in value]
        if isinstance(value, dict):
            return {name: copy(item, field) for name, item in value.items()}
        return value

    result: T = copy(message, "")
    return result


def _fit(text: str, original: str) -> str:
    """Hiding a short value makes a text longer, and the server refuses one past its limit."""
    fitting = (limit for limit in _TEXT_LIMITS if limit >= len(original))
    return wire.clip(text, next(fitting, len(original)))
