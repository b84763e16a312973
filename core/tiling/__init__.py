"""The ways to run a group, what each should cost, and the search among them."""
