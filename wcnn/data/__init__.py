"""Reading of plant data into recordings, and their division into splits and segments."""
