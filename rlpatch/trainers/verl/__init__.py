"""verl: its functions at each seam, how its config becomes a `Job`, and its batch formats."""
