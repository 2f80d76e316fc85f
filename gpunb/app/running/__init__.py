"""`gpunb run`: plans, their cases, and where those execute."""
