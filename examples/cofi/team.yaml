# Three agents propose a one-word answer, and only the chosen one is rewarded.
# Each is shown an example of another kind of question. Train it with: mapl-flow train cofi
name: readers
structure: routing
model: local/HuggingFaceTB/SmolLM2-135M-Instruct  # agent settings given here are defaults
system: Answer with one word.
temperature: 0.8
max_tokens: 3
agents:
  painter:
    prompt: "Q: Tom saw the gray rat in Bern. What color?\nA: gray\nQ: {input}\nA:"
  keeper:
    prompt: "Q: Tom saw the gray rat in Bern. What animal?\nA: rat\nQ: {input}\nA:"
  guide:
    prompt: "Q: Tom saw the gray rat in Bern. What city?\nA: Bern\nQ: {input}\nA:"
options:
  explore: 0.05  # a trained router still tries the others now and then, so its logs can judge the next one
reward: reward.py:right_word
