"""The data as a whole: balance, order, repeats, leaks and shortcuts."""
