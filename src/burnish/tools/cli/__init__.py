"""The `burnish` command line: argument parsing, and the output of the smaller commands."""
