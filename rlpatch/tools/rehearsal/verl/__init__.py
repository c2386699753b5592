"""verl on the CPU platform."""
