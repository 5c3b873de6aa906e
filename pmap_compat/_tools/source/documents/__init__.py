"""Finding, reading and writing the files to check."""
