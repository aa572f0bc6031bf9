"""What a layout would take of each device, worked out from the model's config alone."""
