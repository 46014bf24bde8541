name: cases
structure: sequential
model: local/tiny-0.1
max_tokens: 3
temperature: 1.0
agents:
  low:
    prompt: "{input}"
  up:
    system: "A"
reward: reward.py:cases
