"""What the operations share: autograd wrapping, argument checks, and the ways to compile and launch a kernel."""
