"""Two simulated plants: Tennessee Eastman in mode 3, and a small fluorination reactor."""
