"""Between objects and tables: the stages that `encode` and `decode` are made of."""
