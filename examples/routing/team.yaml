# A dispatcher picks a specialist, and only that one answers.
name: help-desk
structure: routing
model: local/HuggingFaceTB/SmolLM2-135M-Instruct  # agent settings given here are defaults
temperature: 0.5
max_tokens: 48
agents:
  dispatcher:
    max_tokens: 12
  cooking:
    system: You answer questions about food and cooking.
  travel:
    system: You answer questions about trips and places.
options:
  router: dispatcher
  propose: false  # true has both answer first, and the dispatcher pick the better answer
  explore: 0.1    # so that the logs also show how the other specialist would do
reward: reward.py:right_specialist
