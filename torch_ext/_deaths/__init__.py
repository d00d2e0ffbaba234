"""What this process knows of the deaths of other ranks."""
