"""The gateway's side of the cluster: which workers there are, and the jobs that run on them."""
