"""The public functions, one a module. Import them from `tracer`."""
