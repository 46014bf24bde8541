"""A workbook's cell as text: what its owner sees, with no digit lost, and dates in ISO's form."""

import re
from datetime import datetime, time, timedelta
from decimal import Decimal
from typing import Any

# Such as 000, 0.00 or 0%. Other formats add currencies and separators, which are no part of the value.
_DIGITS = re.compile(r"(0+)(?:\.(0+))?(%?)")
_CONTROL = re.compile("_x(00[01][0-9A-Fa-f])_")


def cell_text(value: Any, number_format: str) -> str:
    if isinstance(value, str):
        return re.sub(r"\r\n?", "\n", _CONTROL.sub(lambda code: chr(int(code[1], 16)), value))
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, number_format)
    if isinstance(value, timedelta):
        minutes, seconds = divmod(round(abs(value).total_seconds()), 60)
        return f"{'-' * (value < timedelta())}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    if isinstance(value, datetime) and value.time() == time() and "h" not in number_format.lower():
        return value.date().isoformat()
    return str(value)


def _number(value: float, number_format: str) -> str:
    # Excel shows 15 digits, so that 0.1 + 0.2 is 0.3.
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")
    if not (form := _DIGITS.fullmatch(number_format)):
        return f"{number:f}"
    whole, _, decimals = f"{abs(number).scaleb(2 * len(form[3])):f}".partition(".")
    decimals = decimals.ljust(len(form[2] or ""), "0")
    return f"{'-' * (number < 0)}{whole.zfill(len(form[1]))}{'.' * bool(decimals)}{decimals}{form[3]}"
