"""Running a case, in processes of its own, on this machine."""
