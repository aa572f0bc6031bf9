"""What a run reports: metrics, progress output, experiment trackers and diagnoses."""
