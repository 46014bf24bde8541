# One model call writes both roles, each between its own tags. A model this small seldom keeps
# to that form before it is trained, and a section that it leaves out is an empty answer.
name: listings
structure: centralized
model: local/HuggingFaceTB/SmolLM2-135M-Instruct  # agent settings given here are defaults
temperature: 0.8
agents:
  title:
    prompt: "Write a short title for a shop listing of: {input}"
    max_tokens: 16
  description:
    prompt: "Describe in one sentence: {input}"
    max_tokens: 48
reward: reward.py:every_role_names_it
