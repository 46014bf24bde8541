# A request needs two tool calls, and each agent has room for one. Both get the same prompt,
# so who takes which call is something that they have to learn.
name: tool-split
structure: parallel
model: local/HuggingFaceTB/SmolLM2-135M-Instruct  # agent settings given here are defaults
temperature: 0.8
max_tokens: 14
prompt: |-
  Tools: get_weather(city), get_time(city)
  Answer with one tool call.

  Request: What is the weather in Paris?
  Call: get_weather(city="Paris")

  Request: {input}
  Call:
agents:
  first:
  second:
reward: tools
