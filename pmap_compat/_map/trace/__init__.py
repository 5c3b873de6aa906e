"""The first stage of a call: from arguments and a Python function to a body for one row."""
