# A request needs several calls of the functions that come with it, and the agents must split them.
# It also runs on BFCL's files of parallel calls, with possible_answer/ beside them.
name: callers
structure: parallel
model: local/HuggingFaceTB/SmolLM2-135M-Instruct  # agent settings given here are defaults
temperature: 0.6
max_tokens: 96
system: You call functions. Write each call on its own line, as name(argument=value), and nothing else.
agents:
  first:
    prompt: |-
      Functions: {function}

      Request: {input}

      Write the first half of the calls that this needs. A teammate writes the rest.
  second:
    prompt: |-
      Functions: {function}

      Request: {input}

      Write the second half of the calls that this needs. A teammate writes the rest.
reward: tools
