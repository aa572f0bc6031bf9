"""Chat formats: templates, reasoning blocks and tool calls."""
