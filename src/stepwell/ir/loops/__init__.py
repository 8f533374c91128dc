"""The loop form, in which passes see linalg as expressions over polynomial indices, with its reader and writer."""
