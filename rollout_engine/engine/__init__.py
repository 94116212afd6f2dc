"""The blocking and the async engine, and the core that both of them drive."""
