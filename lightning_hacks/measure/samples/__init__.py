"""A few inputs and outputs, read from replayed steps, in a form that can be looked at."""
