"""The notebook's parts: the fourteen tests, and the trial on random scenarios."""
