"""`schema`: the JSON Schema of team files."""

import json


def schema() -> None:
    """Print the JSON Schema of team files, for an editor. It has the installed plugins' options."""
    from mapl_flow.teams.file.schema import team_schema

    print(json.dumps(team_schema(), indent=1))
