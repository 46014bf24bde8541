# One agent plans a word problem, one solves it, and one may send the solution back.
# A model this small seldom gets the sum right, or gives a verdict, before it is trained.
name: word-problems
structure: planner-solver-critic
model: local/HuggingFaceTB/SmolLM2-135M-Instruct  # agent settings given here are defaults
temperature: 0.5
agents:
  planner:
    prompt: "{input}\n\nIn one sentence, say whether to add, subtract, multiply or divide."
    max_tokens: 40
  solver:
    prompt: "Hint: {planner}\n\nQuestion: {input}\nAnswer in one sentence."
    max_tokens: 96
  critic:
    max_tokens: 32
options:
  max_revisions: 1
reward: reward.py:right_number
