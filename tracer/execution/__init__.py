"""Where and how models run: on threads or Dask, end to end for their outputs, and against the clock."""
