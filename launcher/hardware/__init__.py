"""What machine this is, and how much memory it has now."""
