"""Passes for a GPU, whose blocks cannot wait for each other: long serial work becomes several launches."""
