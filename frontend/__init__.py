"""Text in and text out: everything between a caller and the client."""
