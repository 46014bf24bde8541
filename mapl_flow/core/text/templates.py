"""Prompt templates. They are filled in once, so braces in a user's text stay text."""

import json
import re
from collections.abc import Mapping
from typing import Any

from mapl_flow.core.errors import InputError
from mapl_flow.core.records import spelled

# `{name}` is filled in and `{{name}}` is a literal `{name}`. Other braces, as in JSON, are text.
_PLACEHOLDER = re.compile(r"\{(\{)?([^\W\d](?:[\w .-]*\w)?)(?(1)\})\}")


def placeholders(template: str) -> list[str]:
    return [match[2] for match in _PLACEHOLDER.finditer(template) if not match[1]]


def fill(template: str, values: Mapping[str, Any], agent: str) -> str:
    def replace(match: re.Match[str]) -> str:
        name = match[2]
        if match[1]:
            return f"{{{name}}}"
        if (key := spelled(name, values.keys())) is None:
            raise InputError(
                f'The prompt of agent "{agent}" uses {{{name}}}, which is no column of the task and '
                f"no earlier teammate. It can use: {', '.join(values)}. "
                f"For literal braces, write {{{{{name}}}}}."
            )
        value = values[key]
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)

    return _PLACEHOLDER.sub(replace, template)
