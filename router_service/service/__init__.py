"""What the router does for a request, whichever protocol brought it."""
