"""Code that runs in the sandbox. It is sent as text, so it cannot import the rest of Burnish."""
