"""The way in and out of a call: prompts and keywords to sequences, and sequences to groups."""
