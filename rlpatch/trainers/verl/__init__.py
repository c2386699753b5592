"""verl: its sites, how its config becomes a `Job`, and the launch rules for its own keys."""
