# One agent solves a problem, and the next checks the work and gives the team's answer.
# It also runs on the files of GSM8K and MATH-500. It needs the "math" extra.
name: solvers
structure: sequential
model: local/HuggingFaceTB/SmolLM2-135M-Instruct  # agent settings given here are defaults
temperature: 0.6
agents:
  solver:
    prompt: "{input}\n\nSolve this step by step."
    max_tokens: 200
  checker:
    prompt: |-
      {input}

      A teammate's solution:
      {solver}

      Check it in a sentence or two. End with "The answer is" and the answer.
    max_tokens: 96
reward: math
