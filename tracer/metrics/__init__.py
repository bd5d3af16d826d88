"""How close a run is to FP32, and whether that meets a goal. Plans, sweeps and checks all judge by it."""
