# One agent plans transport and lodging and the other meals and sights, each from its own tables.
# It also runs on TravelPlanner's std_travelplanner.jsonl, with train_ref_info.jsonl beside it.
# A 135M model seldom scores above 0 here, so choose a larger one before you train.
name: planners
structure: parallel
model: local/HuggingFaceTB/SmolLM2-135M-Instruct  # agent settings given here are defaults
temperature: 0.6
max_tokens: 600
agents:  # a small model copies any form that it is shown, so each prompt ends in the real route
  logistics:
    prompt: |-
      {transport_and_lodging}

      Request: {input}

      Repeat the route below. Under each day, add the lines "Transportation:" and "Accommodation:", with one choice from the lists above, or - where none is needed. A teammate plans the meals.

      {route}
  leisure:
    prompt: |-
      {food_and_sights}

      Request: {input}

      Repeat the route below. Under each day, add the lines "Breakfast:", "Lunch:", "Dinner:" and "Attraction:", with names from the lists above, none of them twice. A teammate plans the rest.

      {route}
reward: travel
