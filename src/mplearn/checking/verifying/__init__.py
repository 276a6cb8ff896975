"""Compare a whole training script on several ranks with the same script on one."""
