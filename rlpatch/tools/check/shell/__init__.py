"""Work out what a shell script would launch. No command in it is ever run."""
