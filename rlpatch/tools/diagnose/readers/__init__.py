"""One module for each kind of file. `any_file.read_steps` tells them apart by content."""
