"""Knowing which cases have finished, and whether they would now measure something else."""
