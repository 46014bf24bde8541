"""Taking the examples that quote deleted runs out of versions, and out of the prompts that they were sent in.

A manifest keeps a hash of each example that it has lost. So a prompt that is stored later, or that was left
by a deletion that was cut short, is cleared by the next. A `redact` function may have changed the example in
stored prompts. Each such form is kept too, as "ITS HASH:THE EXAMPLE'S".
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise, product
from typing import Any

from sqlalchemy import Connection, Row, select

from mapl_flow.core.errors import InputError
from mapl_flow.core.records import BASE, digest, now
from mapl_flow.core.redaction import Cleaner
from mapl_flow.core.versions import Example, Version
from mapl_flow.store import Store, tables
from mapl_flow.store.database import lock, rows_in
from mapl_flow.store.deleted import EXAMPLES, mark_deleted
from mapl_flow.store.deleting_text import UNSWEPT, in_turns, pieces
from mapl_flow.store.lists import ListReader, ListWriter, heads_within
from mapl_flow.store.patience import AT_LENGTH, patience
from mapl_flow.store.tables import calls, runs, tasks

# The key of a manifest that has those hashes, by agent.
_REMOVED = "removed"
_OPENS, _CLOSES = "<example>\n", "\n</example>"
_BLOCK = re.compile(f"{_OPENS}(.*?){_CLOSES}(?=\n\n{_OPENS}|\\Z)", re.DOTALL)
# Texts are compared by their runs of this many characters, as not every script has spaces.
_GRAM = 5
_READ_AT_ONCE, _WRITTEN_AT_ONCE = 500, 50
_PROMPTS = (
    select(calls.c.serial, calls.c.run, calls.c.messages, tasks.c.input, tasks.c.messages.label("history"))
    .join_from(calls, runs)
    .join(tasks)
)


def quoting(versions: Sequence[Version], sources: Collection[str]) -> dict[tuple[str, str], list[Example]]:
    """By team and version, the examples from these sources, and any copies of them."""
    quotes = {_hash(one) for version in versions for one in version.examples if one.source in sources}
    found = {(v.team, v.name): [one for one in v.examples if _hash(one) in quotes] for v in versions}
    return {name: own for name, own in found.items() if own}


def remove_examples(store: Store, sources: Collection[str]) -> None:
    if not sources:
        return
    table, log = tables.versions, store.trainings
    forms = _redacted_forms(store, sources)
    with store.database.transaction(write=True) as connection:
        lock(connection, "versions")
        rows = connection.execute(select(table)).all()
        versions = [log.from_manifest(row.manifest) for row in rows]
        found = quoting(versions, sources)
        for row, version in zip(rows, versions, strict=True):
            if gone := found.get((version.team, version.name)):
                removed = row.manifest.get(_REMOVED, {})
                for agent, own in version.settings.items():
                    if hashes := [_hash(one) for one in own.examples if one in gone]:
                        changed = (f"{form}:{one}" for one in hashes for form in sorted(forms[one]))
                        removed[agent] = [*removed.get(agent, ()), *hashes, *changed]
                manifest = {**log.to_manifest(version.without(gone)), _REMOVED: removed}
                change = table.update().filter_by(team=row.team, number=row.number)
                connection.execute(change.values(manifest=manifest))
        if found:
            mark_deleted(connection, [EXAMPLES, UNSWEPT], now())


def _redacted_forms(store: Store, sources: Collection[str]) -> defaultdict[str, set[str]]:
    """By the hash of an example that is to go, those of what `redact` has made of it.

    Only the app may know its function. But a version's prompts hold all of its agent's examples, so each
    example is the most alike of those in a prompt. A form that one which stays has too gives nothing away.
    """
    manifests = store.database.scalars(select(tables.versions.c.manifest))
    versions = list(map(store.trainings.from_manifest, manifests))
    found, forms = quoting(versions, sources), defaultdict[str, set[str]](set)
    for manifest, version in zip(manifests, versions, strict=True):
        gone = found.get((version.team, version.name), ())
        for agent, own in version.settings.items():
            if not any(one in gone for one in own.examples):
                continue
            most = len(own.examples) + len(manifest.get(_REMOVED, {}).get(agent, ()))
            sent = _examples_sent(store, version.name, agent, most)
            for one in own.examples:
                forms[_hash(one)] |= _forms_of(one, version.team, sent)
    going = {_hash(one) for own in found.values() for one in own}
    staying = {form for one in forms.keys() - going for form in forms[one]}
    return defaultdict(set, {one: forms[one] - staying - {one} for one in going})


def _examples_sent(store: Store, version: str, agent: str, most: int) -> set[tuple[str, tuple[str, ...]]]:
    """For each of the agent's prompts, its run's team and what may be examples: blocks and first turns."""
    query = select(runs.c.team, calls.c.messages).join_from(calls, runs).where(calls.c.agent == agent)
    query = query.where((runs.c.version == version) | (calls.c.version == version)).distinct()
    found = set()
    with patience(AT_LENGTH), store.database.transaction() as connection:
        for rows in pieces(connection.execute(query).all(), _READ_AT_ONCE):
            lists = ListReader(connection, (row.messages for row in rows))
            for row in rows:
                sent = list(lists.get(row.messages))
                system = [one.get("content") for one in sent if one.get("role") in ("system", "developer")]
                last = (own[-1].get("text") if own and isinstance(own, list) else own for own in system)
                blocks = (block for text in last for block in _BLOCK.findall(str(text)))
                turns = ((_text(a, "user"), _text(b, "assistant")) for a, b in pairwise(sent))
                pairs = [Example(*turn).as_text() for turn in turns if all(turn)]
                found.add((row.team, (*blocks, *pairs[:most])))
    return found


def _forms_of(example: Example, team: str, sent: Collection[tuple[str, tuple[str, ...]]]) -> set[str]:
    own, forms = _grams(example.as_text()), set()
    # For prompts that are yet to be stored.
    with suppress(InputError):
        clean = Cleaner().of(team).text
        forms.add(_hash(Example(clean(example.input), clean(example.output), example.tool_calls)))
        forms.add(digest(clean(example.as_text())))
    for run_team, texts in sent:
        if texts and example.as_text() not in texts:
            alike = max(texts, key=lambda text: len(own & (its := _grams(text))) / len(own | its))
            # A run of another name may be of a graph around the team, or of another team.
            if run_team == team or 2 * len(own & _grams(alike)) > len(_grams(alike)):
                forms.add(digest(alike))
    return forms


def _grams(text: str) -> set[str]:
    words = text.removeprefix("Request: ").replace("Good answer: ", "", 1)
    return {words[at : at + _GRAM] for at in range(len(words))}


def clear_copies(store: Store) -> None:
    """Of what versions have lost: in their files and in stored prompts. `sweep` then removes the text."""
    manifests = store.database.scalars(select(tables.versions.c.manifest))
    if not (edited := [manifest for manifest in manifests if _REMOVED in manifest]):
        return
    for manifest in edited:
        store.trainings.rewrite(store.trainings.from_manifest(manifest))
    for team in {manifest["team"] for manifest in edited}:
        store.releases.remember(team)
    lost = [pair for manifest in edited for pair in manifest[_REMOVED].items()]
    # A later training may have found the same example in another run.
    kept = {_hash(one) for manifest in manifests for one in store.trainings.from_manifest(manifest).examples}
    forms = (one.split(":") for _, own in lost for one in own)
    hashes = {form[0] for form in forms if kept.isdisjoint(form)}
    # A training's own runs have names of their own, and the examples of the version that it began from.
    revised = _PROMPTS.where((runs.c.version != BASE) | (calls.c.version != BASE))
    with patience(AT_LENGTH), store.database.transaction() as connection:
        rows = list(rows_in(connection, revised, calls.c.agent, {agent for agent, _ in lost}))
        pages = pieces(rows, _READ_AT_ONCE)
        found = [row.serial for some in pages for row, _ in _cleared(connection, some, hashes)]
    in_turns(store.database, (partial(_rewrite, some, hashes) for some in pieces(found, _WRITTEN_AT_ONCE)))


def _rewrite(serials: list[int], hashes: Collection[str], connection: Connection) -> None:
    """Each prompt becomes what its version sends now, so that its run can still be replayed."""
    rows = connection.execute(_PROMPTS.add_columns(calls.c.raw).where(calls.c.serial.in_(serials))).all()
    reader, lists = ListReader(connection, heads_within([row.raw for row in rows])), ListWriter()
    for row, messages in _cleared(connection, rows, hashes):
        # A provider's reply may repeat the instructions, and token ids spell them out.
        raw = lists.add_within(_without_blocks(reader.get_within(row.raw), hashes))
        tokens = dict.fromkeys(("prompt_ids", "completion_ids", "logprobs"))
        own = calls.update().filter_by(serial=row.serial)
        connection.execute(own.values(messages=lists.add(messages), raw=raw, **tokens))
    lists.write(connection)
    written = runs.update().where(runs.c.id.in_({row.run for row in rows}))
    connection.execute(written.values(generation=tables.generation))
    mark_deleted(connection, [UNSWEPT], now())


def _cleared(
    connection: Connection, rows: Sequence[Row[*tuple[Any, ...]]], hashes: Collection[str]
) -> Iterator[tuple[Row[*tuple[Any, ...]], list[Any]]]:
    """The calls whose prompts hold such an example, each with what is left of its prompt."""
    lists = ListReader(connection, (head for row in rows for head in (row.messages, row.history)))
    for row in rows:
        sent = list(lists.get(row.messages))
        # Words that this conversation itself had are no example.
        extra = Counter(_text(one, "user") for one in sent)
        extra.subtract([row.input, *(_text(one, "user") for one in lists.get(row.history))])
        turns: set[int] = set()
        for at, (first, second) in enumerate(pairwise(sent)):
            asked = _text(first, "user")
            if asked and extra[asked] > 0 and _hash(Example(asked, _text(second, "assistant"))) in hashes:
                turns |= {at, at + 1}
                extra[asked] -= 1
        left = _without_blocks([one for at, one in enumerate(sent) if at not in turns], hashes)
        if left != sent:
            yield row, left


def _text(message: Mapping[str, Any], role: str) -> str:
    content = message.get("content")
    return content if message.get("role") == role and isinstance(content, str) else ""


def _without_blocks(value: Any, hashes: Collection[str]) -> Any:
    """Without those that were sent as text. A message or a part that held nothing else goes too."""
    if isinstance(value, Mapping):
        return {key: _without_blocks(item, hashes) for key, item in value.items()}
    if isinstance(value, list):
        items = ((item, _without_blocks(item, hashes)) for item in value)
        return [
            new
            for old, new in items
            if not (isinstance(new, dict) and any(old.get(k) and not new[k] for k in ("content", "text")))
        ]
    if not isinstance(value, str) or _OPENS not in value:
        return value
    # An example may itself hold either tag.
    for opens, closes in product(re.finditer(_OPENS, value), re.finditer(_CLOSES, value)):
        if digest(value[opens.end() : closes.start()]) in hashes:
            before, after = value[: opens.start()], value[closes.end() :]
            left = before.removesuffix("\n\n") + after if before else after.removeprefix("\n\n")
            return _without_blocks(left, hashes)
    return value


def _hash(example: Example) -> str:
    return digest(example.as_text())
