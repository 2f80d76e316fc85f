"""At which revision did a benchmark change?

`steps` searches one benchmark's samples, and `suite` a table of runs at git commits.
"""
