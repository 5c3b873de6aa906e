"""What the names and values in one syntax tree stand for."""
