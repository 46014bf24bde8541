"""Sketches of the app's modules that are not loaded yet, made from their source without running it."""

import ast
import sys
import warnings
from contextlib import suppress
from importlib.util import resolve_name
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from mapl_flow.core.process.module_sources import tree_in, users_source
from mapl_flow.runtime.effects.chosen_code import imports_chosen_in
from mapl_flow.runtime.effects.code_values import last_name
from mapl_flow.runtime.effects.unloaded import names_chosen_in
from mapl_flow.runtime.effects.writes import is_container_made

# Python would call the others as the sketch is looked at.
_KEPT_DUNDERS = (
    "__init__",
    "__post_init__",
    "__call__",
    "__enter__",
    "__exit__",
    "__getitem__",
    "__setitem__",
)
# No package's name begins so. A module with no file then counts as the app's.
_UNLOADED = "unloaded "


class Sketches:
    def __init__(self) -> None:
        self._made: dict[str, ModuleType] = {}

    def module(self, name: str) -> Any:
        """The real one, if it is loaded. None, if it is not the app's."""
        if name not in sys.modules and name not in self._made and (file := users_source(name)):
            module = self._made[name] = ModuleType(_UNLOADED + name)
            module.__package__ = name if file.endswith("__init__.py") else name.rpartition(".")[0]
            with (
                suppress(OSError, SyntaxError, ValueError, RecursionError),
                warnings.catch_warnings(action="ignore"),
            ):
                tree = tree_in(file)
                self._fill(vars(module), tree.body, compile(tree, file, "exec", dont_inherit=True), module)
        return sys.modules.get(name, self._made.get(name))

    def chosen_in(self, function: FunctionType) -> list[ModuleType]:
        """With no word of how its name begins, it could be any script in the folder."""
        names = names_chosen_in(function) if all(imports_chosen_in(function)) else ()
        return list(filter(None, (self.module(one) for one in names if one not in sys.modules)))

    def _fill(self, space: dict[str, Any], body: list[ast.stmt], code: CodeType, module: ModuleType) -> None:
        codes = {one.co_name: one for one in code.co_consts if type(one) is CodeType}
        for node in body:
            match node:
                case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) if name in codes:
                    is_tool = "tool" in (last_name(getattr(one, "func", one)) for one in node.decorator_list)
                    if not is_tool and (name in _KEPT_DUNDERS or not name.startswith("__")):
                        cells = tuple(CellType() for _ in codes[name].co_freevars)
                        space[name] = FunctionType(codes[name], vars(module), closure=cells)
                case ast.ClassDef(name) if name in codes:
                    fields = {one: last_name(one.target) for one in node.body if type(one) is ast.AnnAssign}
                    members = {"__module__": module.__name__, "__dataclass_fields__": [*fields.values()]}
                    self._fill(members, [one for one in node.body if one not in fields], codes[name], module)
                    space[name] = type(name, (), members)
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(
                    ast.Name(name), _, ast.AST() as value
                ):
                    if not name.startswith("__"):
                        space[name] = _sketch_of(value, module)
                case ast.Import(names):
                    space |= {one.asname or one.name: self.module(one.name) for one in names}
                case ast.ImportFrom(source, names, level):
                    with suppress(ImportError):
                        source = resolve_name("." * level + (source or ""), module.__package__)
                        held = _variables_of(self.module(source))
                        for one in names:
                            own = held[one.name] if one.name in held else self.module(f"{source}.{one.name}")
                            space[one.asname or one.name] = own


def _sketch_of(value: ast.AST, module: ModuleType) -> Any:
    kind = vars(module).get(last_name(value.func)) if isinstance(value, ast.Call) else None
    if type(kind) is type and kind.__module__.startswith(_UNLOADED):
        return object.__new__(kind)
    return {} if is_container_made(value) else None


def _variables_of(module: Any) -> dict[str, Any]:
    """To ask a lazy module would load it."""
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
