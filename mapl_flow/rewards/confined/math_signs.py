"""Mathematics as a model writes it in plain text, respelled as the LaTeX that math-verify reads."""

import re
import unicodedata

_SIGNS = str.maketrans({"π": r"{\pi}", "∞": r"{\infty}", "·": "*", "⋅": "*", "°": ""})
_ROOTS = {"√": r"\sqrt", "∛": r"\sqrt[3]", "∜": r"\sqrt[4]"}
_ROOT = re.compile(r"([√∛∜]) ?(?:\(([^()]*+)\)|(\{\\pi\}|\d++(?:\.\d++)?|[a-zA-Z])|\{([^{}]*+)\})")
_SQUARE_UNIT = re.compile(r"(?<=\d )([cmk]?m|ft|in|yd|mi)[²³]")
_POWER = re.compile("⁻?[⁰¹²³⁴-⁹]+")
_FRACTION = re.compile("[¼-¾⅐-⅞]")
_TERM = r"[\w\\{}()\[\]^/*+-]++(?:\.\d[\w\\{}()\[\]^/*+-]*+)*+"
_FORMULA = re.compile(rf"{_TERM}(?: [-+*/] {_TERM})*+")
_NEEDS_LATEX = re.compile(r"\\(?:sqrt|pi|d?frac)(?![a-zA-Z])")


def as_latex(text: str) -> str:
    text = _SQUARE_UNIT.sub(r"\1", text).translate(_SIGNS)
    text = _POWER.sub(lambda power: f"^{{{_plain(power[0])}}}", text)
    text = _FRACTION.sub(lambda sign: r"\frac{{{}}}{{{}}}".format(*_plain(sign[0]).split("/")), text)
    return _ROOT.sub(lambda root: f"{_ROOTS[root[1]]}{{{root[2] or root[3] or root[4] or ''}}}", text)


def with_delimiters(prose: str) -> str:
    """In a sentence with no formula marked, math-verify would take "2\\sqrt{3} units" for 2."""
    if re.search(r"\$|\\[(\[]", prose):
        return prose
    return _FORMULA.sub(lambda found: f"${found[0]}$" if _NEEDS_LATEX.search(found[0]) else found[0], prose)


def _plain(signs: str) -> str:
    return (
        unicodedata.normalize("NFKC", signs).replace("\N{MINUS SIGN}", "-").replace("\N{FRACTION SLASH}", "/")
    )
