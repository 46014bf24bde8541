"""Writes tasks.jsonl and unseen.jsonl. They share no sentence and no order number."""

import json
import random
from pathlib import Path

# The last three of each queue are kept for the unseen tickets.
COMPLAINTS = {
    "billing": [
        "I was charged twice for order {}.",
        "The invoice for order {} has the wrong total.",
        "Please refund my payment for order {}.",
        "My card was billed too much on order {}.",
        "Why is there an extra fee on order {}?",
        "The price I paid for order {} is wrong.",
        "You charged my card the wrong amount for order {}.",
        "I need a refund of the fee on order {}.",
        "Order {} was billed twice, says my invoice.",
    ],
    "delivery": [
        "Order {} has not arrived yet.",
        "The parcel for order {} went to the wrong address.",
        "When will order {} be shipped?",
        "The courier lost the package with order {}.",
        "Tracking for order {} has not moved in days.",
        "Order {} was delivered to my neighbour.",
        "My package for order {} never arrived.",
        "Where is the courier with order {}?",
        "Order {} was shipped a week ago and is late.",
    ],
    "login": [
        "I cannot log in to see order {}.",
        "I forgot my password and need to check order {}.",
        "My account is locked, so I cannot open order {}.",
        "The sign-in page rejects me when I look for order {}.",
        "My username is not accepted, and order {} is in there.",
        "The password reset link fails, and I need order {}.",
        "I am locked out of the account that holds order {}.",
        "My password stopped working after order {}.",
        "I cannot sign in to change order {}.",
    ],
}
OPENINGS = ["", "", "Hello. ", "Hi, ", "Please help. "]

draw = random.Random(0)
orders = draw.sample(range(100, 1000), 300)
for name, own, kept in (("tasks", orders[:200], slice(6)), ("unseen", orders[200:], slice(6, None))):
    with (Path(__file__).parent / f"{name}.jsonl").open("w") as file:
        for order in own:
            queue = draw.choice(list(COMPLAINTS))
            text = draw.choice(OPENINGS) + draw.choice(COMPLAINTS[queue][kept]).format(order)
            print(json.dumps({"input": text, "queue": queue, "order": str(order)}), file=file)
