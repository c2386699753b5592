"""A job's settings as plain keys and values, from a file or from the running job. Knows no trainer's keys."""
