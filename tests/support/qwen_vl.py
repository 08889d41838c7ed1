"""Qwen2-VL's processor and config, on a small tokenizer."""

import json

from tokenizers import AddedToken
from transformers import Qwen2VLConfig

from tests.support.environments import programs
from tests.support.models import Model


def torchvision():
    """Its lib folder. Qwen's processor needs it, and PyPI's needs a CUDA torch."""
    wanted = "--no-deps", "torchvision=0.28.0=cpu_py311*", "libstdcxx", "libgcc"
    return programs("torchvision", *wanted).with_name("lib")


def vision_model(folder):
    names = ["image_pad", "video_pad", "vision_start", "vision_end"]
    markers = [AddedToken(f"<|{name}|>", special=True, normalized=False) for name in names]
    model = Model(folder, "qwen2_5_vl", markers=markers)
    Qwen2VLConfig(architectures=["Qwen2VLForConditionalGeneration"]).save_pretrained(folder)
    kinds = {"processor_class": "Qwen2VLProcessor", "image_processor_type": "Qwen2VLImageProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(kinds))
    return model
