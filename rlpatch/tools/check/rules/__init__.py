"""The rules. Each is a function from a job to its findings."""
