"""What a run tells its user: metrics and progress."""
