"""Read a job's settings as plain keys and values, from a file or from the running job."""
