"""The project: a learner's own trainer, which is checked as a whole program."""
