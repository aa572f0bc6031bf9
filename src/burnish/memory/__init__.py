"""Memory estimates, token budgets, and retries after running out of memory."""
