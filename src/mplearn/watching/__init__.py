"""Find mistakes that never hang, with no reference: in optimizer steps, data and files."""
