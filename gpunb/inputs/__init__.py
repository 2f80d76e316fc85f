"""Readers of users' text, YAML, tables, arrays and notebooks. None runs or unpickles anything."""
