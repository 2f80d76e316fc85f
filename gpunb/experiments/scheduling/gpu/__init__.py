"""The probe kernel, and what is measured with it on a real card."""
