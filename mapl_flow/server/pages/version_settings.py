"""The part of a version's page that shows how its settings differ from another version's."""

from collections.abc import Sequence

from mapl_flow.core.version_differences import Difference, differences
from mapl_flow.core.versions import Version
from mapl_flow.server.pages.differences import Texts, compare_texts


def changed_settings(
    versions: Sequence[Version], name: str, against: str | None
) -> list[tuple[Difference, Texts]]:
    named = {version.name: version for version in versions}
    found = differences(named.get(name), named.get(against)) if against else []
    return [(one, compare_texts(one.before, one.after)) for one in found]
