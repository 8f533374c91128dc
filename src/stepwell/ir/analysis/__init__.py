"""Recognise what a piece of the loop form computes: a sum, a contraction, an epilogue or an attention."""
