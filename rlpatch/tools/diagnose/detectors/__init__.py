"""One module for each kind of finding. Each has `detect(steps)`, which yields findings and doubts."""
