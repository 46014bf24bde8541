"""The promises that only a real model, or a real server, can show."""

import os
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from mapl_flow import Agent, load_team, read_tasks
from mapl_flow.core.text.templates import fill
from mapl_flow.models.engine import engine_for
from mapl_graphs import parallel

pytestmark = pytest.mark.real_model

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).parents[2]


@pytest.mark.timeout(900)
def test_the_demo_gains_40_points_and_its_adapters_work_in_plain_peft(cli, store):
    # In float32 a step takes several times as long, and the first 7 bring most of the gain.
    slow = engine_for(f"local/{NAME}").dtype == torch.float32
    result = cli("demo", *(["--steps", 7] if slow else []))
    assert result.code == 0, result.err

    def exact(version):
        runs = list(store.runs(origin="eval", version=version))
        return sum(run.metrics["exact"] and not run.metrics["idle"] for run in runs) / len(runs)

    assert exact("v1") - exact("base") >= 0.4
    assert "before  first:" in result.out
    for suggestion in result.out.partition("Try next:\n")[2].splitlines()[:2]:
        assert cli(*shlex.split(suggestion)[1:]).code == 0

    agents = [
        a.model_copy(update={"temperature": 0}) for a in load_team("mapl-flow-demo/team.yaml").agents.values()
    ]
    team = parallel(agents, name="tool-split").with_version("v1")
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    for agent in agents:
        base = AutoModelForCausalLM.from_pretrained(NAME, dtype=engine_for(agent.model).dtype)
        peft = PeftModel.from_pretrained(base, team.version.artifacts[agent.name].path)
        for task in read_tasks("mapl-flow-demo/unseen.jsonl", limit=2):
            messages = [{"role": "user", "content": fill(agent.prompt, {"input": task.input}, agent.name)}]
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
            ids = peft.generate(**prompt, max_new_tokens=agent.max_tokens)[0, prompt["input_ids"].shape[1] :]
            assert team.invoke(task)["outputs"][agent.name] == tokenizer.decode(ids, skip_special_tokens=True)


def test_the_tldr_example_runs_on_real_posts(cli, shared_data):
    posts = ["--tasks", shared_data / "tldr" / "tldr.csv", "--input-field", "query", "--limit", 2]
    result = cli("eval", ROOT / "examples" / "tldr" / "team.yaml", *posts, "--json").json
    assert (result["n"], result["failed"]) == (2, 0)
    assert result["metrics"]["rouge_l"] > 0


@pytest.fixture
def server(tmp_path):
    Agent("download", f"local/{NAME}", max_tokens=1).invoke("Hi")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    program = Path(sys.executable).with_name("transformers")
    arguments = [program, "serve", NAME, "--host", "127.0.0.1", "--port", str(port), "--device", "cpu"]
    log = tmp_path / "server.log"
    with (
        log.open("w") as output,
        subprocess.Popen(
            arguments, stdout=output, stderr=output, env={**os.environ, "HF_HUB_OFFLINE": "1"}
        ) as process,
    ):
        try:
            while True:
                assert process.poll() is None, log.read_text()
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.kill()


def test_a_team_of_api_agents_runs_against_transformers_serve(cli, store, server):
    Path("team.yaml").write_text(
        f"structure: sequential\nmodel: openai/{NAME}\napi_base: {server}\n"
        "temperature: 0\nmax_tokens: 12\nmax_concurrency: 2\ntimeout: 100\nagents:\n  drafter:\n  editor:\n"
    )
    Path("tasks.txt").write_text("What is the capital of France?\nName a colour.\nCount to three.\n")
    runs = cli("run", "team.yaml", "--tasks", "tasks.txt", "--json").lines
    assert [run["status"] for run in runs] == ["ok"] * 3
    drafter, editor = store.run(runs[0]["id"]).calls
    assert "Paris" in drafter.output
    assert drafter.output in editor.messages[-1]["content"]
    assert 0 < editor.output_tokens <= 12
