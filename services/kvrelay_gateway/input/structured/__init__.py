"""From a request's constraint, tools and reasoning to one grammar that is safe to give a worker."""
