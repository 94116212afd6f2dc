"""The rollout methods, each in a module or package of its own."""
