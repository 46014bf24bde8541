"""Stands in for an app and its users: it serves 200 tickets, and every second one gets thumbs."""

from pathlib import Path

from reward import right

from mapl_flow import Store, load_team, read_tasks, record

here = Path(__file__).parent
store = Store()
team = load_team(here / "team.yaml", store=store)
tickets = read_tasks(here / "tasks.jsonl")

with record(store) as recording:
    team.batch([ticket.input for ticket in tickets], {"max_concurrency": 32})

runs = {run.input: run for run in map(store.run, recording.run_ids)}
for ticket in tickets[::2]:
    run = runs[ticket.input]
    for agent, is_right in right(ticket, run.outputs).items():
        store.add_reward(run.id, bool(is_right), agent=agent, name="serve.py")
print(f"Served {len(runs)} tickets with {team.version or 'base'}, and gave thumbs on {len(tickets[::2])}.")
