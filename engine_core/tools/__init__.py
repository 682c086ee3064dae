"""Commands that measure or watch an engine. No request passes through them."""
