"""The `burnish` command line, and the code behind every command other than `train`."""
