"""Joins the search of `planning`, which knows no framework, to what can make and run the changed model."""
