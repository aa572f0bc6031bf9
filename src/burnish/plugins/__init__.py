"""What rewards, environments and tools have in common: being named, configured and called."""
