"""Keys and passwords: how they are recognised, and taken out of text."""

import base64
import os
import re
import traceback
from bisect import bisect
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any
from urllib.parse import quote, unquote

HIDDEN = "[key]"

_NAME = re.compile(
    r"api.?key|(secret|access|private|subscription).?key|client.?secret|pass(w(or)?d|.?phrase)$"
    r"|(access|auth|api|bearer|refresh|session|hf|hub|azure.?ad).?token$"
    r"|(^|^proxy-|header\.)authorization$|header\.(set.)?cookie$",
    re.IGNORECASE,
)
_VARIABLE = ("_API_KEY", "_TOKEN", "_SECRET", "_SECRET_KEY", "_ACCESS_KEY", "PASSWORD")
# The forms of common providers' keys. Each pattern starts with a literal, which makes the search fast.
# A key does not start within a word, but may follow an escape, such as JSON's \n or a URL's %20.
_ESCAPED = r"(?<=\\[nrt]...)|(?<=%[0-9A-F]{2}...)"
_FORMS = {
    "sk-": re.compile(rf"sk-(?:(?<![\w-]sk-)|{_ESCAPED})(?=[\w-]*\d)[\w-]{{20,}}", re.ASCII),
    "hf_": re.compile(rf"hf_(?:(?<!\whf_)|{_ESCAPED})[A-Za-z0-9]{{30,}}", re.ASCII),
    "gh": re.compile(rf"gh[pousr](?:(?<!\wgh.)|{_ESCAPED})_[A-Za-z0-9]{{36,}}", re.ASCII),
    "github_pat_": re.compile(r"github_pat_\w{60,}", re.ASCII),
    "sk_live_": re.compile(r"sk_live_[A-Za-z0-9]{24,}"),
    "rk_live_": re.compile(r"rk_live_[A-Za-z0-9]{24,}"),
    # Its length is fixed, so in the middle of a longer word it is no key.
    "AIza": re.compile(r"AIza(?!(?<=[\w+/-]AIza)[\w-]{35}[A-Za-z0-9])[\w-]{35}", re.ASCII),
}
# Base64 spells those forms by chance: a Google key in 1 of 50 megabytes. No key has 200 characters.
_BASE64 = re.compile(
    r"""(?:(?<![A-Za-z0-9])|(?<=\\n))(?:
      (?:[A-Za-z0-9+/]{60,76}+(?:\r?\n|(?:\\r)?\\n)){3,}+       # In lines, as in a mail,
        (?:(?:[A-Za-z0-9+/]{4})++(?![\w+/-])|[A-Za-z0-9+/]++=)? # and the last of them.
    | [\w-]{200,}+                                              # URL-safe.
    | (?:[A-Za-z0-9+/]|\\/|%2[BF]){200,}+                       # Standard, also as JSON or a URL escapes it.
    | (?<=;base64,)[\w+/-]++
    )""",
    re.VERBOSE | re.ASCII,
)
# Bytes, raw or as Python or JSON writes them, spell a URL with a password by chance.
_BINARY = re.compile(r"[\x00-\x1f\x7f-\x9f]|\\x[0-9a-f]{2}|\\u00[01]")
# From here on, a pattern's first group is what comes before the secret, and its second the secret.
# As in JSON or a URL. A digit or a hyphen tells a key from a placeholder such as YOUR_API_KEY.
_NAMED_KEY = re.compile(
    r"""(api.?key["']?\s*[:=]\s*["']|[?&](?:api.?)?key=)(?=[\w.-]*[\d-])([\w.-]{8,})""", re.IGNORECASE
)
_URL_PASSWORD = re.compile(r"""(://[^\s/:@"']{0,128}:)(?!\d+[,;?#)])([^\s/"']{1,256})(?=@)""")
# In a URL's query, or among a database's settings. A function's argument is code.
_NAMED_PASSWORD = re.compile(
    r"""((?:[?&;](?:ssl)?|(?:host|port|user|dbname)=[^\s,]{1,256} )[Pp]assword=)('[^'\n]+'|[^\s&;"']+)"""
)
_TOKEN = re.compile(r"(Bearer |[?&](?:access_)?token=)(?=[\w.~+/=%-]*\d)([\w.~+/=%-]{16,})")
# A field of JSON or of a printed dict, such as a tool's result. Its name decides.
# Its quotes are escaped where it is within another JSON text.
_FIELD = re.compile(r"""["']([\w.-]{1,64}+)(\\*+)["'] ?: ?(?:\2(["'])|(?=\d))""")
_NUMBER = re.compile(r"\d{4,}+(?=\s*[,}])")
# What a schema or a form's error says of such a field.
_ABOUT_A_FIELD = re.compile(
    r"(?i:str(ing)?|text|required|optional|missing|invalid|incorrect|redacted"
    r"|none|null|yes|no|true|false|n/a|\.+| +)"
    r"|(?=.*(KEY|TOKEN|SECRET|PASS|PWD|YOUR|HERE|INVALID|REQUIRED|TOO_))[A-Z]+(_[A-Z]+)+"
)
_A_SENTENCE_ABOUT_IT = re.compile(
    r"^(The|Your|Enter|Wrong|Invalid|Incorrect) ([\w']+ ){0,2}pass(word|phrase)\b"
    r"|(?i:\d characters|\bmust (be|not|have|contain|include|match)\b|\bis (required|invalid|incorrect)\b"
    r"|\btoo (short|long|weak|common)\b|(not|n't) (match|be (blank|empty|null))\b)"
)
# A person chooses these, so they may be short, a number or several words. "reset_password" is a topic.
_CHOSEN = re.compile(
    r"(?i)(?!(reset|forgot|change|recover|has|use|require|need|show)s?.?pass|how).*pass(w|.?phrase)"
)
_AFTER = {"://": _URL_PASSWORD, "assword=": _NAMED_PASSWORD, "Bearer ": _TOKEN, "token=": _TOKEN}
_PLACEHOLDER = re.compile(
    r"\$?(?i:(your|my|db)?_?pass(word|wd)?|secret)|\*+|x+|\$[A-Z_][A-Z\d_]*|%s|\$?[{<\[].*[}>\]]"
)

# A message is not training data, so more can go from it than is surely a secret.
# Over HTTP, a user's name with no password is a token.
_URL_USER = re.compile(
    r"(https?://|://(?=[^\s/@]{0,128}:))([^\s/]{1,512}|[^\s/:]{0,128}:(?!\d+/)\S{1,256}?)(?=@)"
)
# A URL that was given in place of a file has lost a slash.
_PATH_USER = re.compile(r"(\w:/)([^\s/:]{0,128}:\S{1,256})(?=@)")
_QUERY_KEY = re.compile(r"""(?i)([?&][\w-]{0,32}(?:key|token|secret|password|sig|signature)=)([^\s&"']+)""")
_SETTING = re.compile(r"""(?i)(password=|(?:password|api.?key)["']: ["'])('[^'\n]+'|[^\s&"']+)""")

LEAST_SECRET = 6
_MOST_REMEMBERED = 1000
# Replaced whole, so that another thread can read it without a lock.
_remembered: tuple[str, ...] = ()


@lru_cache(maxsize=4096)
def names_a_key(name: str) -> bool:
    return bool(_NAME.search(name))


def remember(*secrets: object) -> None:
    """Hide these from now on, wherever they turn up. A word such as "postgres" stays ordinary text."""
    global _remembered
    given = [one for one in secrets if isinstance(one, str) and len(one) >= 8 and _is_unusual(one)]
    if new := [form for one in given for form in (one, quote(one, safe="")) if form not in _remembered]:
        _remembered = tuple(dict.fromkeys([*_remembered, *new]))[-_MOST_REMEMBERED:]


def remember_within(settings: Mapping[str, Any]) -> None:
    remember(*secrets_within(settings))


def secrets_within(value: Any, name: str = "") -> Iterator[str]:
    """What settings hold under a key's name or in a URL, in each form that a server could quote it in."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            is_header = name.endswith("headers") and re.search("(?i)key|token|secret|auth|cookie", str(key))
            yield from secrets_within(item, "authorization" if is_header else str(key))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from secrets_within(item, name)
    elif isinstance(value, str) and names_a_key(name):
        yield re.sub("^(Bearer|Basic) ", "", value)
    elif isinstance(value, str) and "://" in value:
        for _, user in _URL_USER.findall(value):
            password = user.split(":", 1)[-1]
            basic = base64.b64encode(unquote(user).encode(errors="replace")).decode()
            yield from (password, unquote(password), basic)
        for _, key in _QUERY_KEY.findall(value):
            yield from (key, unquote(key))


def quoted_keys(error: BaseException) -> list[str]:
    """The keys of a refused request that its error quotes. They are remembered, as an app may pass that on.

    OpenAI's SDK takes them out of `error.request`, so they are looked for where the error was raised.
    """
    text, held = str(error), set[str]()
    for raised in filter(None, (error, error.__cause__)):
        for frame, _ in traceback.walk_tb(raised.__traceback__):
            for name in {"self", "request", "response"}.intersection(frame.f_code.co_varnames):
                # It may be any object of the app's, and half made.
                with suppress(Exception):
                    held.update(_keys_in(frame.f_locals[name]))
    remember(*(quoted := [key for key in held if key in text]))
    return quoted


def _keys_in(value: Any) -> Iterator[str]:
    """Of a request or a response of httpx, or of a chat model."""
    if type(value).__module__.startswith("httpx"):
        request = getattr(value, "request", value)
        yield from secrets_within({"headers": dict(request.headers), "url": str(request.url)})
    else:
        yield from (
            one.get_secret_value() for one in vars(value).values() if type(one).__name__ == "SecretStr"
        )


def known_secrets() -> list[str]:
    """Those of the environment, and those that were remembered. One may hold another, so longest first."""
    # Reading the variables takes ten times as long as seeing that none has changed.
    return sorted(
        [*_exported(*getattr(os.environ, "_data", os.environ).copy().items()), *_remembered],
        key=len,
        reverse=True,
    )


@lru_cache(maxsize=1)
def _exported(*_environment: object) -> list[str]:
    """A placeholder such as "not-needed" is ordinary text."""
    return [
        key
        for name in os.environ
        if name.endswith(_VARIABLE) and len(key := os.environ.get(name, "")) >= 12 and _is_unusual(key)
    ]


def _is_unusual(text: str) -> bool:
    return text.startswith("sk-") or (len(text) >= 16 and " " not in text) or any(map(str.isdigit, text))


def hide(text: str, secrets: Iterable[str]) -> str:
    """A run's text, without `secrets` and whatever has the form of one."""
    for secret in secrets:
        text = text.replace(secret, HIDDEN)
    for start, form in _FORMS.items():
        if start in text and form.search(text):
            text = _hide_outside_base64(form, text)
    if "key" in text or "Key" in text or "KEY" in text:
        text = _NAMED_KEY.sub(_unless_placeholder, text)
    for mark, pattern in _AFTER.items():
        if mark in text:
            text = pattern.sub(_unless_placeholder, text)
    return _hide_fields(text) if '":' in text or "':" in text else text


def _hide_fields(text: str) -> str:
    parts, done = [], 0
    for field in _FIELD.finditer(text):
        name, escape, quote_mark = field.groups()
        if field.start() >= done and names_a_key(name):
            value = (_value_before(escape, quote_mark) if quote_mark else _NUMBER).match(text, field.end())
            if value and _is_secret(name, value[0]):
                parts += [text[done : value.start()], HIDDEN if quote_mark else f'{escape}"{HIDDEN}{escape}"']
                done = value.end()
    return "".join([*parts, text[done:]])


@lru_cache(maxsize=16)
def _value_before(escape: str, quote_mark: str) -> re.Pattern[str]:
    """Each level of JSON doubles the backslashes of the one within."""
    slashes = re.escape(escape)
    within = rf"[^\\\n{quote_mark}]|{slashes}\\(?:{slashes}[\\{quote_mark}]|[^\\\n])|\\+[^\\\n{quote_mark}]"
    return re.compile(rf"(?:{within})++(?={slashes}{quote_mark})")


def _is_secret(name: str, value: str) -> bool:
    if not _CHOSEN.match(name) and (len(value) < LEAST_SECRET or " " in value):
        return False
    if _PLACEHOLDER.fullmatch(value) or _ABOUT_A_FIELD.fullmatch(value):
        return any(map(str.isdigit, value))
    return not _A_SENTENCE_ABOUT_IT.search(value)


def _hide_outside_base64(form: re.Pattern[str], text: str) -> str:
    spans = [(0, 0), *(data.span() for data in _BASE64.finditer(text))]

    def unless_within(match: re.Match[str]) -> str:
        _, end = spans[bisect(spans, match.start(), key=lambda span: span[0]) - 1]
        return match[0] if match.end() <= end else HIDDEN

    return form.sub(unless_within, text)


def _unless_placeholder(match: re.Match[str]) -> str:
    is_no_secret = _PLACEHOLDER.fullmatch(match[2]) or (
        match.re is _URL_PASSWORD and _BINARY.search(match[0])
    )
    return match[0] if is_no_secret else match[1] + HIDDEN


def hide_in_message(text: str, secrets: Iterable[str] = ()) -> str:
    """An error or a log record, without the secrets that are known and these too."""
    own = [secret for secret in secrets if len(secret) >= LEAST_SECRET]
    text = hide(text, sorted([*own, *known_secrets()], key=len, reverse=True))
    for pattern in (_URL_USER, _PATH_USER, _QUERY_KEY, _SETTING):
        text = pattern.sub(_unless_hidden, text)
    return text


def _unless_hidden(match: re.Match[str]) -> str:
    """A user's name stays beside a password that is hidden already, and so does the PASSWORD of a hint."""
    is_safe = match[2].endswith((":***", f":{HIDDEN}", ":PASSWORD")) or match[2].startswith(HIDDEN)
    return match[0] if is_safe else match[1] + HIDDEN


def hide_within(value: Any, name: str = "") -> Any:
    """Settings in JSON's types, fit to be stored and shown."""
    if isinstance(value, Mapping):
        return {key: hide_within(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [hide_within(item, name) for item in value]
    if isinstance(value, str):
        return HIDDEN if value and names_a_key(name) else hide_in_message(value)
    return value
