"""What a machine has, and how ranks share it. Needs no engine."""
