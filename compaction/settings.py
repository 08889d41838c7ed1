"""The server's config, from a file's or a program's values and from the environment."""

import json
import os
from collections.abc import Mapping
from typing import Any

import yaml

from compaction import v1 as pb
from compaction.core.errors import InvalidRequestError
from compaction.documents import to_message, to_sampling, to_strategy

_PREFIX = "COMPACTION_"


def from_environment() -> dict[str, Any]:
    """COMPACTION_STORE is `store`, and so on. What is not a string is written as YAML."""
    values = {}
    for field in pb.ServerConfig.DESCRIPTOR.fields:
        name = field.name.removesuffix("_json")
        variable = _PREFIX + name.upper()
        # Kubernetes sets COMPACTION_PORT to such a URL if a Service is called "compaction".
        if (text := os.environ.get(variable)) and not text.startswith("tcp://"):
            plain = isinstance(getattr(pb.ServerConfig(), field.name), str) and name == field.name
            values[name] = text if plain else _load(text, variable)
    if isinstance(values.get("engines"), str):
        values["engines"] = values["engines"].replace(",", " ").split()
    return values


def _load(text: str, variable: str) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError:
        raise InvalidRequestError(f"{variable} is not valid YAML.") from None


def to_config(given: Mapping[str, Any]) -> pb.ServerConfig:
    values = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in given.items()}
    options = {name: values.pop(name, None) for name in ("chat_template_kwargs", "image_options")}
    if not isinstance(values.get("token"), str | None):  # The usual error would show it.
        raise InvalidRequestError("The token must be a string. Put it in quotes.")
    strategy, sampling = values.pop("strategy", None), values.pop("sampling", None)
    config = to_message(pb.ServerConfig, values, "the config")
    for name, mapping in options.items():
        if not isinstance(mapping, Mapping | None):
            raise InvalidRequestError(f"{name} must be a mapping.")
        if mapping:
            setattr(config, f"{name}_json", json.dumps(dict(mapping), default=str))  # For dates.
    config.strategy.CopyFrom(to_strategy(strategy or {}))
    config.sampling.CopyFrom(to_sampling(sampling or {}))
    return config
