"""What a server does: it turns recording on once, and keeps each run's id for feedback that comes later."""

import re
from pathlib import Path

from app import build

from mapl_flow import Store, load_team, read_tasks, record

here = Path(__file__).parent
# Any chat models would do, such as ChatOpenAI. These need no key.
graph = build(load_team(here / "team.yaml").agents)


def redact(text):
    return re.sub(r"[\w.+-]{1,64}@[\w.-]+", "[email]", text)


store = Store()
recording = record(store, tags=["demo"], redact=redact).start()

for request in read_tasks(here / "tasks.txt", limit=12):
    with recording.track() as run_ids:
        reply = graph.invoke({"messages": [("user", request.input)]})["messages"][-1].text
    print(f"{run_ids[0][:8]}  {request.input}\n          {reply!r}")
