# Two agents summarize a post at two lengths. The reward likes a pair that differ in the right way.
name: summaries
structure: parallel
model: local/HuggingFaceTB/SmolLM2-135M-Instruct  # agent settings given here are defaults
temperature: 0.8
agents:
  brief:
    prompt: "Summarize in one sentence:\n\n{input}"
    max_tokens: 32
  detailed:
    prompt: "Summarize in three sentences:\n\n{input}"
    max_tokens: 72
reward: tldr
