"""Guessing a sequence's next tokens, so that one step can check several.

A guess is kept only if it equals the token that sampling picks anyway. So nothing here can change
an output: it can only change how many steps the output takes.
"""
