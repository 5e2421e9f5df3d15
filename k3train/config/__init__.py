"""The typed config: its schema, the built-in recipes, and reading it from files and overrides."""

from k3train.config.architecture import ModelConfig, VisionConfig
from k3train.config.loader import load_config, recipes
from k3train.config.schema import Config

__all__ = ["Config", "ModelConfig", "VisionConfig", "load_config", "recipes"]
