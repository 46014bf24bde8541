"""What a value means, from the type of the setting that it is given to."""

import inspect
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import SecretStr

from mapl_flow.teams.file.parsing import Scalar, Section

_FLAGS = {"true": True, "false": False}
# YAML 1.1 reads these as flags, and 1.2 as text.
_WORDS = {"yes": True, "on": True, "no": False, "off": False}
_WHOLE = re.compile(r"[-+]?[0-9]{1,100}")
_DECIMAL = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,2})?")
_PADDED = re.compile(r"[-+]?0[0-9]")
_COMMA = re.compile(r"[-+]?[0-9]+,[0-9]+")
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")


def respelt(section: Section, known: Collection[str]) -> Section:
    """With `Max Tokens` and `max-tokens` as `max_tokens`, if that is known."""
    found = Section()
    for key, value in section.items():
        usual = re.sub(r"[\s-]+", "_", key.strip().lower())
        found.add(usual if key not in known and usual in known else key, value, section.places[key])
    return found


def settings_in(section: Section, types: Mapping[str, Any]) -> Section:
    found = respelt(section, types)
    found.update({key: typed(value, types.get(key, Any)) for key, value in found.items()})
    return found


def parameter_types(function: Callable[..., Any]) -> dict[str, Any]:
    signature = inspect.signature(function)
    # Annotations that are text may name what was imported only for a type checker.
    with suppress(Exception):
        signature = inspect.signature(function, eval_str=True)
    return {
        name: bool if one.annotation is one.empty and isinstance(one.default, bool) else one.annotation
        for name, one in signature.parameters.items()
        if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
    }


def alternatives(annotation: Any) -> Iterator[Any]:
    """The types that a union allows."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType, Annotated):
        for one in arguments[:1] if origin is Annotated else arguments:
            yield from alternatives(one)
    else:
        yield annotation


def typed(value: Any, annotation: Any = Any) -> Any:
    """As plain Python values. One that does not fit is left for its setting to refuse."""
    kinds = [kind for kind in alternatives(annotation) if kind is not NoneType]
    if isinstance(value, Scalar):
        return _scalar(value, kinds)
    if isinstance(value, Section):
        return {key: typed(item, _held_by(kinds, in_mapping=True)) for key, item in value.items()}
    if isinstance(value, list):
        held = _held_by(kinds, in_mapping=False)
        return [typed(item, held) for item in value]
    return value


def _held_by(kinds: list[Any], *, in_mapping: bool) -> Any:
    for kind in kinds:
        origin, held = get_origin(kind), [one for one in get_args(kind) if one is not ...]
        if isinstance(origin, type) and issubclass(origin, Collection) and len(held) == 1 + in_mapping:
            return held[-1]
    return Any


def _scalar(value: Scalar, kinds: list[Any]) -> Any:
    kinds = [one for kind in kinds for one in _of_choices(kind)]
    takes_text = any(kind in (str, SecretStr, Path) for kind in kinds)
    takes_other = any(kind in (bool, int, float) for kind in kinds)
    if takes_text == takes_other or Any in kinds:
        return value.text if value.quoted else _unknown(value)
    if takes_text:
        return value.text
    if bool in kinds and (flag := (_FLAGS | _WORDS).get(value.text.lower())) is not None:
        return flag
    if _THOUSANDS.fullmatch(value.text) and float not in kinds:
        whole = re.sub("[.,]", "", value.text)
        raise value.place.error(
            f"{value.text} is no plain whole number. Write it with digits alone, as {whole}."
        )
    if _THOUSANDS.fullmatch(value.text) and "," in value.text:
        raise _unclear_number(value)
    return _number(value.text.replace(",", ".") if _COMMA.fullmatch(value.text) else value.text)


def _of_choices(kind: Any) -> list[Any]:
    return [type(choice) for choice in get_args(kind)] if get_origin(kind) is Literal else [kind]


def _unknown(value: Scalar) -> Any:
    """Where any type would do, only what JSON would call a flag or a number is one."""
    text = value.text
    if (flag := _WORDS.get(text.lower())) is not None:
        meant = str(flag).lower()
        raise value.place.error(f'{text} could be text or a flag. Write "{text}" in quotes, or {meant}.')
    if _COMMA.fullmatch(text):
        raise _unclear_number(value, f', or "{text}" in quotes if it is text')
    return _FLAGS.get(text.lower(), text if _PADDED.match(text) else _number(text))


def _number(text: str) -> int | float | str:
    if _WHOLE.fullmatch(text):
        return int(text)
    return float(text) if _DECIMAL.fullmatch(text) and not text.isdigit() else text


def _unclear_number(value: Scalar, more: str = "") -> Exception:
    text = value.text
    readings = [f"{float(text.replace(',', '.')):.15g}"]
    if _THOUSANDS.fullmatch(text):
        readings.append(re.sub("[.,]", "", text))
    return value.place.error(f"{text} can be read in two ways. Write {' or '.join(readings)}{more}.")
