"""What runs in the sandbox. It is sent there as text, so it imports only the standard library."""
