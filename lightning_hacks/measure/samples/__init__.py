"""A few inputs and outputs, read from recorded steps, in a form that can be looked at."""
