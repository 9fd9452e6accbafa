"""What a model's chat template expects, and how its answers mark reasoning and tool calls."""
