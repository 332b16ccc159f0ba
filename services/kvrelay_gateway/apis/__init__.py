"""One module or package for each HTTP dialect. `base` says what each provides."""
