"""Writes tasks.txt and unseen.txt, which share no wording and no order."""

import random
from pathlib import Path

REQUESTS = {
    "tasks.txt": (
        [
            "Where is order {}?",
            "When will order {} get here?",
            "Has order {} shipped yet?",
            "Track order {}, please.",
        ],
        [
            "I want my money back for order {}.",
            "Order {} came broken. Pay me back.",
            "Please refund order {}.",
            "I was charged twice for order {}.",
        ],
    ),
    "unseen.txt": (
        ["What day does order {} come?", "I am still waiting for order {}.", "Is order {} on its way?"],
        [
            "Return my payment for order {}.",
            "Order {} is faulty and I want a refund.",
            "Give me the money for order {} back.",
        ],
    ),
}
COUNT = 48

orders = iter(random.Random(0).sample(range(1000, 10000), 2 * COUNT))
for name, (shipping, billing) in REQUESTS.items():
    texts = [text for pair in zip(shipping, billing, strict=True) for text in pair]
    lines = [texts[i % len(texts)].format(next(orders)) for i in range(COUNT)]
    Path(__file__).with_name(name).write_text("\n".join(lines) + "\n")
