"""Which decomposer takes which type."""
