"""Stand-ins for what needs a GPU, shared by both trainers."""
