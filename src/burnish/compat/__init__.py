"""Other frameworks' command lines."""
