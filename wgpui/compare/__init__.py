"""One prompt and seed on two sets of kernels: the job that measures them, and the report that tells the result."""
