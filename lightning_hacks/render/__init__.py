"""Terminal, TensorBoard and HTML views of a record."""
