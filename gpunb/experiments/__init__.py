"""The experiments. They use the helper package, and never each other."""
