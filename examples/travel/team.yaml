# One agent plans transport and lodging and the other meals and sights, each from its own tables.
# It also runs on TravelPlanner's std_travelplanner.jsonl, with train_ref_info.jsonl beside it.
name: planners
structure: parallel
model: local/HuggingFaceTB/SmolLM2-135M-Instruct  # agent settings given here are defaults
temperature: 0.6
max_tokens: 600
agents:
  logistics:
    prompt: |-
      {transport_and_lodging}

      Route:
      {route}

      Request: {input}

      Choose the transportation and the accommodation from the lists above. A teammate plans the meals.
      Write every day in this form, with - where nothing is needed:

      Day 1:
      Current City: from A to B
      Transportation: Flight F0000000, or Taxi, or Self-driving
      Accommodation: name, city
  leisure:
    prompt: |-
      {food_and_sights}

      Route:
      {route}

      Request: {input}

      Choose the meals and attractions from the lists above, none of them twice. A teammate plans the rest.
      Write every day in this form, with - where nothing is needed:

      Day 1:
      Breakfast: name, city
      Lunch: name, city
      Dinner: name, city
      Attraction: name, city; name, city
reward: travel
