"""The real-time notebook: paced loops that search and insert, judged against a deadline."""
