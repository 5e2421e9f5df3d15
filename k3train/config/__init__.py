"""The typed config: its schema, the built-in recipes, and the loader that reads files and overrides.

Start with `schema.py`, which has `Config`, and `loader.py`. What follows from a config by arithmetic alone is here too:
FLOPs, valid parallel layouts and the pipeline split. Nothing in this package imports torch.
"""

from k3train.config.architecture import ModelConfig, VisionConfig
from k3train.config.loader import load_config, recipes
from k3train.config.schema import Config

__all__ = ["Config", "ModelConfig", "VisionConfig", "load_config", "recipes"]
