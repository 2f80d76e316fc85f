"""How far `measure` can be trusted: against known durations, other timers and CUPTI."""
