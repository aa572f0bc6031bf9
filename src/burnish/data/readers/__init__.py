"""From a location to its rows, one at a time. `opening.py` is the way in."""
