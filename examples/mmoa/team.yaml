# Four agents answer, a gate picks two of them to improve on the answers, and a fifth writes the final one.
# Fit the gate with: mapl-flow train mmoa team.yaml --tasks tasks.csv --score-answers
name: panel
structure: mmoa
model: local/HuggingFaceTB/SmolLM2-135M-Instruct  # or an API model, such as openai/gpt-4o-mini
temperature: 0.5
max_tokens: 12
agents:
  geographer:
    system: You know every country. Answer in one short sentence.
  pupil:
    system: You are good at sums. Answer in one short sentence.
  poet:
    system: You only ever write about the moon.
  host:
    system: You greet people warmly, and ask how their day was.
  editor:  # the last agent is the aggregator
    system: Answer in one short sentence.
options:
  layers: 3
  explore: true  # a trained gate still tries other agents, so its logs can train the next one
reward: reward.py:names_the_answer
