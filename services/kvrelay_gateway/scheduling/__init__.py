"""Which request goes next, and to whom. Plain Python over a mirror of the workers' caches."""
