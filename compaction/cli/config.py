"""The server's config: its file, then the environment, then the command line."""

import argparse

from compaction import v1 as pb
from compaction.core.flags import reject_history_flags
from compaction.core.limits import Limits
from compaction.documents import read_yaml
from compaction.settings import from_environment, to_config


def load_config(arguments: argparse.Namespace) -> pb.ServerConfig:
    values = read_yaml(arguments.config) if arguments.config else {}
    reject_history_flags(values, str(arguments.config))
    values |= from_environment()
    for name in pb.ServerConfig.DESCRIPTOR.fields_by_name:
        if (given := getattr(arguments, name, None)) not in (None, []):
            values[name] = given
    text, options = arguments.chat_template_kwargs or "", values.get("chat_template_kwargs")
    flag = Limits(pb.Limits()).load_json(text, dict, "--chat-template-kwargs")
    if isinstance(options, dict | None):
        values["chat_template_kwargs"] = (options or {}) | flag
    return to_config(values)
