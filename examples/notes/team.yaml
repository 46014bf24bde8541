# Two API agents in a row, with a reward of your own. It needs OPENAI_API_KEY.
# For a server of your own, add api_base. To train an agent, give it a local/ model.
name: notes
structure: sequential
model: openai/gpt-4o-mini
max_tokens: 200
agents:
  drafter:
    system: You write short notes to colleagues.
    prompt: "Write a note to {audience} that says: {input}"
  editor:
    system: You tighten drafts. Reply with the note alone.
    prompt: "Cut this to 40 words or fewer, and keep every fact.\n\n{drafter}"
reward: reward.py:short_and_complete
