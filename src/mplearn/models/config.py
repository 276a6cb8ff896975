"""The configuration, under both of its names."""

from mplearn.config import TransformerConfig

GPTConfig = TransformerConfig
