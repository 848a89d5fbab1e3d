"""One module for each subcommand, and what only those need."""
