"""Grade a class: share the students' notebooks out among examiners, and gather the marks."""
