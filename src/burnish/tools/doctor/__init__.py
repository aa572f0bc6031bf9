"""`burnish doctor`: what would stop or spoil a run, found before it starts."""
