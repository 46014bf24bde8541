# Three agents answer a question, revise after reading each other, and vote.
name: quiz-panel
structure: discussion
model: local/HuggingFaceTB/SmolLM2-135M-Instruct  # agent settings given here are defaults
temperature: 0.5
max_tokens: 40
agents:
  teacher:
    system: You are a teacher. Answer in one short sentence.
  librarian:
    system: You are a librarian. Answer in one short sentence.
  skeptic:
    system: You doubt what others say. Answer in one short sentence.
options:
  rounds: 2
  vote: true  # or name one of the agents as the judge
reward: reward.py:names_the_answer
