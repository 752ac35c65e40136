"""Converters of other projects' checkpoints to our backbones. `registry` lists the formats."""
