"""A report's figures, whichever file they came from."""
