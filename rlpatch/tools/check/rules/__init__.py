"""The rules that are not particular to one trainer. Each is a function from a job to its findings."""
