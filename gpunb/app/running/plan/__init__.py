"""Plans, and the cases that they expand into."""
