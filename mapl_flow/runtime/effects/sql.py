"""Whether SQL writes. Text that is no SQL does not, and gets the database's own error."""

import re
from collections.abc import Iterator

_UNSAID = re.compile(r"'[^']*'|\$(\w*)\$.*?\$\1\$|--[^\n]*|/\*.*?\*/|(\"[^\"]*\"|`[^`]*`)", re.DOTALL)
_NAME = r"(?P<table>[^\s(]*)"
_WRITES = [
    re.compile(pattern)
    for pattern in (
        rf"\b(?:(?:insert|replace|merge|upsert)(?: or \w+| ignore)? into|delete from) {_NAME}",
        r"^(?:select|with)\b(?!.*\binsert\b).*\binto (?!@|temp(?:orary)? )",
        rf"\bupdate (?:only |or \w+ )?{_NAME} (?:as )?(?:\w+ )?set\b",
        rf"^(?:drop|alter|truncate) (?!session )(?:table |view )?(?:if exists )?{_NAME}",
        rf"^create (?:unique )?index (?!if not exists).*?\bon {_NAME}",
        # Apps make sure of their tables each time that they connect.
        r"^create (?!.*\bif not exists\b|(?:or replace )?temp|(?:unique )?index)",
        r"^(?:insert|replace|merge|upsert|delete|update(?! (?:only |or \w+ )?\S+ (?:as )?(?:\w+ )?set\b))"
        r" (?!(?:or \w+ |ignore )?into |from )",
        r"^(?:grant|revoke|call|exec|execute|do|notify|refresh|rename|comment on|load data)\b",
        r"^copy (?!.*\bto stdout\b)|^pragma user_version ?=|\b(?:nextval|setval|pg_notify) ?\(",
    )
]
_TEMPORARY = re.compile(rf"^create (?:or replace )?temp\w* (?:table|view) (?:if not exists )?{_NAME}")


def writes(sql: str, temporary: set[str]) -> bool:
    """`temporary` has the names of the run's temporary tables, and is given any that this makes."""
    return any(table not in temporary for table in _changed(sql, temporary))


def _changed(sql: str, temporary: set[str]) -> Iterator[str | None]:
    plain = _UNSAID.sub(lambda found: re.sub(r"\W", "", found[2]) if found[2] else " ", sql)
    for statement in (" ".join(one.split()) for one in plain.lower().split(";")):
        if made := _TEMPORARY.match(statement):
            temporary.add(made["table"])
        if not re.match(r"explain (?!.*\banalyze\b)", statement):
            yield from (one.groupdict().get("table") for rule in _WRITES for one in rule.finditer(statement))
