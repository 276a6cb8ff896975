"""Grade a class: find what each student handed in, check it, and write the marks."""
