"""From a request, in no API's dialect, to the jobs that will answer it."""
