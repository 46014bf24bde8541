"""This process: its threads, forks, plugins, extras, and the user's code in it."""
