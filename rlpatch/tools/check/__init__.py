"""Find the faults in a launch script or config before the job is queued, or as it starts."""
