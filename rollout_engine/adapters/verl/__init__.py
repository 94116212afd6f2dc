"""verl's rollouts on the engine. verl loads `plugin` by its entry point. See docs/trainers.md."""
