"""What the `math` reward is made of: finding a final answer, and comparing two answers."""
