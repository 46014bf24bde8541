"""Whether a trained agent gives the same greedy text on other servers. docs/open-models.md starts them.

python benchmarks/weights_out.py mapl-flow-demo/team.yaml mapl-flow-demo/unseen.jsonl --version v1 \\
    --agent first http://127.0.0.1:11434/v1 http://127.0.0.1:8080/v1

Each server must know the exported agent by the agent's name.
"""

import argparse
import tempfile

import httpx

from mapl_flow import Call, Store, Team, load_team, read_tasks, record


def answers(team: Team, agent: str, prompts: list[list[dict[str, str]]], store: Store) -> list[Call]:
    with record(store) as recording:
        for messages in prompts:
            team.agents[agent].invoke(messages, temperature=0)
    return [store.run(run).calls[0] for run in recording.run_ids]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("team", "tasks", "--version", "--agent"):
        parser.add_argument(name)
    parser.add_argument("servers", nargs="+")
    options = parser.parse_args()
    team = load_team(options.team)
    agent = team.agents[options.agent]
    texts = [(agent.prompt or "{input}").format(input=task.input) for task in read_tasks(options.tasks)]
    prompts = [[{"role": "user", "content": text}] for text in texts]
    with tempfile.TemporaryDirectory() as folder, Store(f"{folder}/store.db") as store:
        base = answers(team.with_version("base"), options.agent, prompts, store)
        trained = answers(team.with_version(options.version), options.agent, prompts, store)
    changed = sum(old.output != new.output for old, new in zip(base, trained, strict=True))
    print(f"Training changed {changed} of {len(trained)} answers.")
    for server in options.servers:
        same = same_length = 0
        for call in trained:
            request = {"model": options.agent, "messages": call.messages, "temperature": 0}
            reply = httpx.post(
                f"{server}/chat/completions", json={**request, "max_tokens": agent.max_tokens}, timeout=600
            ).json()
            text = reply["choices"][0]["message"]["content"]
            same += text == call.output
            same_length += reply["usage"]["prompt_tokens"] == call.input_tokens
            if text != call.output:
                print(f"  {call.output!r} here, and {text!r} there")
        print(f"{server}: {same} answers are the same, and {same_length} prompts have as many tokens.")


if __name__ == "__main__":
    main()
