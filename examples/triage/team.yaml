# Two agents file each support ticket. The team has no reward: people's thumbs are all that it learns from.
name: triage
structure: parallel
model: local/HuggingFaceTB/SmolLM2-135M-Instruct
temperature: 0.7
max_tokens: 14
stop: "\n"
agents:
  queue:
    system: You sort tickets.
    prompt: "Ticket: {input}\n\nIs it about billing, delivery or login? Answer with one word."
  order:
    system: You copy numbers.
    prompt: "Ticket: {input}\n\nWhat is the order number? Answer with the number only."
