"""The one reader of users' text, YAML, tables, arrays and notebooks. It never runs or unpickles."""
