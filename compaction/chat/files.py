"""Reads a model's tokenizer, template and configs. They are data: no model code is run."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from compaction.core.errors import InvalidRequestError

_NAMES = [
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "config.json",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
]


@dataclass(frozen=True)
class ModelFiles:
    name: str
    tokenizer_json: str
    # By transformers' names: "default", and "tool_use" if the model has one for tools.
    templates: dict[str, str]
    # What templates know as bos_token, eos_token and so on.
    special_tokens: dict[str, str]
    stop_ids: frozenset[int]
    # The embedding table may be padded beyond the tokenizer. 0 if the model does not say.
    vocab_size: int
    # 0 if the model does not say. An engine's own may be shorter.
    window: int
    has_vision: bool


def read_model(model: str, template_file: str = "") -> ModelFiles:
    folder = Path(model) if Path(model).is_dir() else _download(model)
    if not (folder / "tokenizer.json").is_file():
        raise InvalidRequestError(
            f"{model} has no tokenizer.json. Load its tokenizer with transformers and "
            "save_pretrained() it to a folder, which writes one."
        )
    config = _json(folder / "config.json")
    config |= config.get("text_config") or {}
    tokenizer = _json(folder / "special_tokens_map.json") | _json(folder / "tokenizer_config.json")
    stops = _json(folder / "generation_config.json").get("eos_token_id", config.get("eos_token_id"))
    return ModelFiles(
        name=model,
        tokenizer_json=_text(folder / "tokenizer.json"),
        templates=(
            {"default": _text(Path(template_file))}
            if template_file
            else _templates(folder, tokenizer)
        ),
        special_tokens={
            name: token["content"] if isinstance(token, dict) else token
            for name, token in tokenizer.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        },
        stop_ids=frozenset([stops] if isinstance(stops, int) else stops or ()),
        vocab_size=config.get("vocab_size", 0),
        window=config.get("max_position_embeddings", 0),
        has_vision=bool(config.get("vision_config")),
    )


def _download(model: str) -> Path:
    try:
        return Path(snapshot_download(model, allow_patterns=_NAMES))
    except Exception as error:  # The hub client's errors share no base class.
        raise InvalidRequestError(
            f"The model {model!r} is not a folder, and Hugging Face did not serve it: {error}"
        ) from error


def _templates(folder: Path, tokenizer_config: dict[str, Any]) -> dict[str, str]:
    files = {
        "default": folder / "chat_template.jinja",
        "tool_use": folder / "additional_chat_templates/tool_use.jinja",
    }
    if files["default"].is_file():
        return {name: _text(path) for name, path in files.items() if path.is_file()}
    found = (tokenizer_config | _json(folder / "chat_template.json")).get("chat_template")
    if isinstance(found, str):
        return {"default": found}
    return {item["name"]: item["template"] for item in found or ()}


def _json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(_text(path)) if path.is_file() else {}
    except ValueError as error:
        raise InvalidRequestError(f"{path} is not valid JSON: {error}") from None


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InvalidRequestError(f"Cannot read {path}: {error}") from None
