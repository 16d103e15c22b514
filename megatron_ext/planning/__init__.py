"""What a recipe will need, worked out with no GPU and no data."""
