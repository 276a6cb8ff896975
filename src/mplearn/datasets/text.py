"""Text as bytes to train on."""

import hashlib
import re

from mplearn.errors import UsageError

VOCAB = 256  # a token is one byte of UTF-8


def default_text() -> bytes:
    """Python's own help topics, without the rules and padding of their tables."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise UsageError("This Python has no pydoc_data. Name a text file with --data.") from None
    text = "\n".join(topics[name] for name in sorted(topics))
    text = re.sub(r"[-=+*~]{4,}|\|", "", text)
    return re.sub(r" *\n\s*", "\n", re.sub(" +", " ", text)).encode()


def fingerprint(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()
