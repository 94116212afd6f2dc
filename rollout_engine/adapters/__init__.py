"""The engine under other projects' trainers. See docs/trainers.md."""
