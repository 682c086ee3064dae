"""Reaching a core: sockets, the handshake and launching. It deals in token ids only."""
