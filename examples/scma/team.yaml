# A reasoner, with a segmenter and a scorer on its own weights. Train it with: mapl-flow train scma
# The version that this makes runs the reasoner alone. It needs the "math" extra.
name: reasoner
structure: scma
model: local/HuggingFaceTB/SmolLM2-135M-Instruct  # agent settings given here are defaults
temperature: 0.6
agents:
  reasoner:
    system: Solve the problem in a few short sentences.
    max_tokens: 72
  # To have another model rate the reasoning, name it:
  # scorer: {model: openai/gpt-4o-mini}
reward: math
