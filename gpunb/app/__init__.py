"""The command line, plans and batch runs, and the summary."""
