"""A user's own function with static parameters: its space, its programs, and what a call of it runs."""
