"""Pictures and clips: from a prompt's parts to its placeholders, and from pixels to features."""
