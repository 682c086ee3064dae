"""From the images in a prompt or a conversation to the features that a core encodes."""
