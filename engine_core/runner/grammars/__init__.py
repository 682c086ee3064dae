"""Holding an output to a grammar: a caller's structured output, and a chat's thought and calls.

cache       each request's grammars, compiled off the loop and shared between requests
lanes       runs that work in `trial` processes, under CPU limits
trial       those processes, and their jobs
calls       the grammar of a chat's tool calls
mask        the tokens that one grammar allows next
turn_mask   the same for a chat's reply, which is free text between its grammars
"""
