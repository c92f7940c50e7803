"""A check that is one function of one watched step."""

Step = check = None
