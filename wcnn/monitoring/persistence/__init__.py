"""The model's directory and the monitor's state file."""
