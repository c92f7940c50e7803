"""The example data and models. The data needs the `demo` extra."""
