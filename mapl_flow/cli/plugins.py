"""`plugins`."""

import inspect

from mapl_flow.cli import options
from mapl_flow.cli.printing import say_json, table
from mapl_flow.core.errors import InputError
from mapl_flow.core.process.plugins import NOUNS, Group, load_plugin, plugin_names


def plugins(json: options.Json = False) -> None:
    """List the installed plugins. Each is a structure, reward, trainer, credit rule, hook or artifact."""
    names = {group: plugin_names(group) for group in NOUNS}
    if json:
        say_json(names)
    else:
        table([(NOUNS[group], name, _summary(group, name)) for group in NOUNS for name in names[group]])


def _summary(group: Group, name: str) -> str:
    try:
        return (inspect.getdoc(load_plugin(group, name)) or "").partition("\n")[0]
    except InputError as error:
        return str(error)
