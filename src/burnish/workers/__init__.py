"""Other processes that hold objects for the loop: on this machine, or on Ray."""
