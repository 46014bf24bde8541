"""`export_version`: a version's weights as folders that load without mapl-flow, and its settings as JSON."""

import json
import re
import shutil
from collections.abc import Collection, Sequence
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml

from mapl_flow.core.errors import InputError, suggest
from mapl_flow.core.escapes import inert, inert_json
from mapl_flow.core.process.extras import require_extra
from mapl_flow.core.records import LOCAL
from mapl_flow.core.versions import OF_AN_AGENT, AgentSettings, Version
from mapl_flow.data.feedback.splits import ancestry
from mapl_flow.evaluation.standings import scored, unsettled
from mapl_flow.store import Store, StoreLike, as_store
from mapl_flow.store.releases import Scores

_SETTINGS = "settings.json"


def export_version(
    version: Version,
    folder: str | PathLike[str],
    *,
    merged: bool = False,
    agents: Collection[str] = (),
    store: StoreLike = None,
) -> dict[str, Path]:
    """Write a folder for each artifact and a file of any settings, and return them by name.

    `merged` folds each adapter in.
    """
    if not isinstance(version, Version):
        raise InputError(
            f"Give a trained Version, such as store.version(team, name), and not {version!r:.60}."
        )
    target, names = Path(folder).expanduser(), [agents] if isinstance(agents, str) else list(agents)
    for name in names:
        if name not in (known := {**version.artifacts, **version.settings}):
            raise InputError(f'{version} has no weights for "{name}". {suggest(name, known)}')
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} is there already. Name a new or an empty folder.")
    settings = {name: _as_json(own) for name, own in version.settings.items() if name in (names or [name])}
    names, opened = [name for name in version.artifacts if name in (names or [name])], as_store(store)
    if not (names or settings):
        raise InputError(f"{version} has neither weights nor settings, so there is nothing to export.")
    for name in names:
        if not version.artifacts[name].path.is_dir():
            raise InputError(f"The weights of version {version} are not at {version.artifacts[name].path}.")
    target.parent.mkdir(parents=True, exist_ok=True)
    # Written aside, so that an export that fails leaves nothing that looks whole.
    with TemporaryDirectory(dir=target.parent, prefix=".partial-") as partial:
        for name in names:
            _write(version, name, Path(partial) / name, opened, merged=merged)
        if settings:
            (Path(partial) / _SETTINGS).write_text(json.dumps(settings, indent=1) + "\n", encoding="utf-8")
            names.append(_SETTINGS)
        target.mkdir(exist_ok=True)
        return {name: (Path(partial) / name).rename(target / name) for name in names}


def _as_json(settings: AgentSettings) -> dict[str, Any]:
    return {key: value for key, value in asdict(settings).items() if key in settings.given}


def _write(version: Version, name: str, folder: Path, store: Store, *, merged: bool) -> None:
    artifact = version.artifacts[name]
    if merged and artifact.kind == "adapter":
        require_extra("train", "Merging weights")
        from mapl_flow.models.engine.weights.merging import save_merged

        save_merged(version.agents[name]["model"], artifact.path, folder)
    else:
        shutil.copytree(artifact.path, folder)
    if (config := folder / "config.json").exists():
        config.write_text(json.dumps(_with_rope(json.loads(config.read_bytes())), indent=2), encoding="utf-8")
    if artifact.kind in OF_AN_AGENT:
        card = _card(version, name, store, folder, is_adapter=artifact.kind == "adapter" and not merged)
        (folder / "README.md").write_text(card, encoding="utf-8", errors="replace")


def _with_rope(config: dict[str, Any]) -> dict[str, Any]:
    """Ollama reads the keys of transformers 4, and without them takes another model's values in silence."""
    rope = config.get("rope_parameters") or {}
    if "rope_theta" not in rope:
        return config
    scaled = rope.get("rope_type", "default") != "default"
    return config | {"rope_theta": rope["rope_theta"]} | ({"rope_scaling": rope} if scaled else {})


def _card(version: Version, name: str, store: Store, folder: Path, *, is_adapter: bool) -> str:
    settings = version.agents[name]
    base = settings["model"].removeprefix(LOCAL)
    is_folder = Path(base).is_absolute()
    head = {
        **({} if is_folder else {"base_model": base}),
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["mapl-flow", version.algorithm, *["lora"] * is_adapter],
    }
    used = {
        key: value
        for key, value in settings.items()
        if key not in ("model", "student") and value not in (None, {})
    }
    if own := version.settings.get(name):
        used |= {key: value for key, value in _as_json(own).items() if key != "model"}
    line = ancestry(version, store.versions(version.team))
    trainings = [
        f"| {v} | {v.parent} | {v.algorithm} | {v.steps} | {len(v.runs)} | {v.created_at:%Y-%m-%d} |"
        for v in line
    ]
    return "\n".join(
        [
            f"---\n{yaml.safe_dump(head, sort_keys=False)}---\n",
            f"# {_text(name)}, of {_text(version.team)} {version}\n",
            f"{'A LoRA adapter' if is_adapter else 'Whole weights'} for one agent of a team, "
            f"trained with mapl-flow from {_text(Path(base).name if is_folder else base)}. "
            "That model's licence applies. It may repeat text from the runs that it was trained on.\n",
            "## Use\n",
            f"```python\n{_loading(folder, is_adapter=is_adapter)}\n```\n",
            "The agent had these prompts and settings:\n",
            _block(used),
            "## Training\n",
            "| Version | From | Trainer | Steps | Runs | Date |\n|---|---|---|---|---|---|",
            *trainings,
            "",
            _block(version.config),
            "## Evaluation\n",
            _evaluations(store.releases.scores(version.team), version, name),
        ]
    )


def _loading(folder: Path, *, is_adapter: bool) -> str:
    config = folder / "config.json"
    library, auto = "transformers", "AutoModelForCausalLM"
    if is_adapter:
        library, auto = "peft", "AutoPeftModelForCausalLM"
    elif config.exists() and "vision_config" in json.loads(config.read_bytes()):
        auto = "AutoModelForImageTextToText"
    return f'from {library} import {auto}\n\nmodel = {auto}.from_pretrained("PATH/TO/THIS/FOLDER")'


def _evaluations(stored: Sequence[Scores], version: Version, name: str) -> str:
    rows: dict[tuple[str, str | None], str] = {}
    for one, own in scored(stored, version.name):
        if one.agent in (None, name) and (one.reward, one.agent) not in rows:
            ends = "{:.3f} to {:.3f}".format(*own.ci95) if own.ci95 else "-"
            of = "this agent" if one.agent else "the whole team"
            rows[one.reward, one.agent] = (
                f"| {of} | {_text(one.reward)} | {own.n} | {own.failed} | {own.mean:.3f} | {ends} |\n"
            )
    head = "| Of | Reward | Tasks | Failed runs | Mean | 95% interval |\n|---|---|---|---|---|---|\n"
    problem = unsettled(stored, version.name)
    parts = [head + "".join(rows.values()) if rows else "", f"{problem}\n" if problem else ""]
    return "\n".join(filter(None, parts)) or "This version has not been evaluated.\n"


def _text(words: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|#&])", r"\\\1", inert(" ".join(words.split())))


def _block(value: object) -> str:
    """JSON has no line that starts with a fence, whatever a prompt holds."""
    return f"```json\n{inert_json(json.dumps(value, indent=1, ensure_ascii=False))}\n```\n"
