"""Scores methods of comparison on unchanged code, and on changes of known size."""
