"""How large a user's file, and each part of it, may be. docs/limits.md lists them."""

# In characters: a line, a table's row, an item of a JSON array, or a file that is read whole.
LONGEST = 64_000_000
# Arrays and objects within each other. What reads a value later takes a few stack frames for each.
DEEPEST_TASK = 100
# An exported run holds its task, and its graph's state with up to two levels for each.
DEEPEST_LOG = 250

# Deflate reaches about 1,000 to 1, but only on text that repeats with next to nothing new.
MOST_INFLATION = 250
# Up to this many bytes, any ratio is harmless, even as a workbook's cells at 100 bytes of memory for each.
FREE_INFLATION = 4_000_000

# In bytes, unpacked, for what is held whole: a task file, a workbook or a pipe.
LARGEST_HELD = 1_000_000_000
MOST_TASKS = 1_000_000

MOST_AGENTS = 500
# The highest `max_steps`, and its default. LangGraph's own default lets a loop make 10,000 calls.
MOST_STEPS = 10_000
USUAL_STEPS = 200
# For a local model in an API model's place, which answers at any length. Its own default is 256.
STUDENT_TOKENS = 1024
