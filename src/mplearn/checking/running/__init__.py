"""Run the reference and the ranks, and record what each computed."""
