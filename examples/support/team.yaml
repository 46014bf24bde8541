# Makes the app in app.py a team, so that run, eval, replay, credit and train work on it.
name: support
graph: app.py:build
model: local/HuggingFaceTB/SmolLM2-135M-Instruct  # or an API model, such as openai/gpt-4o-mini
temperature: 0.7
max_tokens: 20
agents:
  supervisor:
    max_tokens: 4
  shipping:
  billing:
  editor:
reward: reward.py:resolved
# Replays, evaluations and training run no other tool.
safe_tools: [track]
stand_ins:
  refund: reward.py:pretend_refund
