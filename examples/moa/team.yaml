# Two agents explain something, improve on both explanations, and a third writes the final one.
name: explainers
structure: moa
model: local/HuggingFaceTB/SmolLM2-135M-Instruct  # agent settings given here are defaults
temperature: 0.7
max_tokens: 64
agents:
  scientist:
    system: You explain causes precisely, in two sentences.
  teacher:
    system: You explain things to a child, in two sentences.
  editor:  # the last agent is the aggregator
    system: You write one clear explanation, in two sentences.
options:
  layers: 3
reward: reward.py:covers_the_points
