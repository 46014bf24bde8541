# A graph of your own, in which one of three agents adds nothing.
# "mapl-flow credit" finds it, and "mapl-flow train cofi" gives each agent only its own credit.
name: free-rider
graph: app.py:build
input: text
output: record
model: local/HuggingFaceTB/SmolLM2-135M-Instruct  # agent settings given here are defaults
system: Answer with one word.
temperature: 0.8
max_tokens: 3
agents:
  color:
  animal:
  reviewer:
reward: app.py:right_fields
