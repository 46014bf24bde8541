# One agent writes a helper named aux and the other the main function, neither seeing the other's code.
# It also runs on HumanEval.jsonl.gz. The reward runs what the models write: see docs/code-reward.md.
name: coders
structure: parallel
model: local/HuggingFaceTB/SmolLM2-135M-Instruct  # agent settings given here are defaults
temperature: 0.6
max_tokens: 160
agents:
  helper:
    prompt: |-
      A teammate is writing this Python function:

      {input}
      Write a helper function named aux, which takes the same arguments and does the hardest step.
      Reply with the code of aux alone.
  main:
    prompt: |-
      Write this Python function:

      {input}
      Call aux, a teammate's helper, which takes the same arguments and does the hardest step.
      Reply with the code of {entry_point} alone, and do not define aux.
reward: code
