"""How large a user's file, and each part of it, may be. docs/limits.md lists them."""

# In characters: a line, a table's row, an item of a JSON array, or a file that is read whole.
LONGEST = 64_000_000
# Arrays and objects within each other. What reads a value later takes a few stack frames for each.
DEEPEST = 100

# Deflate reaches about 1,000 to 1, and logs that repeat a long prompt on each line about 100.
MOST_INFLATION = 250
FREE_INFLATION = 32_000_000

# In bytes, unpacked, for what is held whole: a task file, a workbook or a pipe.
LARGEST_HELD = 1_000_000_000
MOST_TASKS = 1_000_000
