"""What is particular to one framework or kind of target. Only `tracer.inputs` imports these."""
