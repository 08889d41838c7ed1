"""Parses the command line. A command's module is imported only when it runs."""

import argparse
import importlib
import logging
import math
import sys
from collections.abc import Sequence
from importlib.metadata import version

from compaction.client.transport import ADDRESS
from compaction.core.errors import CompactionError

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# By the module that is missing. Any other belongs to `server`.
_EXTRAS = {
    "psycopg": "postgres",
    "pyarrow": "export",
    "torch": "local",
    "transformers": "local",
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    try:
        return int(importlib.import_module(f"compaction.cli.{arguments.command}").run(arguments))
    except ModuleNotFoundError as error:
        missing = str(error.name).partition(".")[0]
        extra = "local" if arguments.command == "demo" else _EXTRAS.get(missing, "server")
        return _fail(f"`{arguments.command}` needs compaction-service[{extra}] installed: {error}")
    except CompactionError as error:
        return _fail(str(error))
    except KeyboardInterrupt:
        return 130


def _fail(message: str) -> int:
    print(f"compaction: {message}", file=sys.stderr)
    return 2


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(
        prog="compaction", description="Explicit context compaction for RL on LLM agents."
    )
    root.add_argument("--version", action="version", version=version("compaction-service"))
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")

    _add_serve(commands.add_parser("serve", help="run the service"))
    check = commands.add_parser("check", help="lint training recipes for flags that drop history")
    check.add_argument("files", nargs="+", metavar="FILE", help="YAML, JSON, TOML or a script")
    _add_model_options(commands.add_parser("doctor", help="what this template and engine support"))
    _add_show(commands.add_parser("show", help="list a run's rollouts, or print one"))
    _add_plan(commands.add_parser("plan", help="price strategies on past episodes, with no model"))
    _add_verify(commands.add_parser("verify", help="check stored traces, and their logprobs"))
    _add_export(commands.add_parser("export", help="write traces to Parquet or JSONL"))
    _add_prune(commands.add_parser("prune", help="delete finished rollouts"))
    demo = commands.add_parser("demo", help="the whole job on a small model")
    demo.add_argument("--model", default=DEMO_MODEL, help="default: %(default)s")
    return root


def _add_serve(serve: argparse.ArgumentParser) -> None:
    _add_model_options(serve)
    serve.add_argument("--store", metavar="FILE_OR_POSTGRES_URL", help="default: compaction.db")
    serve.add_argument("--host", help="the address to listen on (default: 127.0.0.1)")
    serve.add_argument("--port", type=int, help="the gRPC port (default: 50051; 0 picks one)")
    serve.add_argument(
        "--http-port",
        type=int,
        help="for the OpenAI and Anthropic endpoints (default: off; 0 picks one)",
    )
    serve.add_argument("--metrics-port", type=int, help="for Prometheus (default: off)")
    serve.add_argument("--strategy", metavar="FILE_OR_PRESET", help="for rollouts that name none")
    serve.add_argument("vllm_args", nargs="*", metavar="-- VLLM_ARG", help="for --engine vllm")


def _add_show(show: argparse.ArgumentParser) -> None:
    show.add_argument("rollout_id", nargs="?", metavar="ROLLOUT", help="default: list them")
    _add_service_options(show, "list")
    show.add_argument("--html", metavar="FILE", help="write the rollout as one page instead")
    show.add_argument("--model", metavar="NAME_OR_DIR", help="default: the rollout's own")


def _add_plan(plan: argparse.ArgumentParser) -> None:
    plan.add_argument("file", nargs="?", metavar="JSONL", help="transcripts; default: the server's")
    _add_service_options(plan, "replay")
    plan.add_argument("--model", metavar="NAME_OR_DIR", help="default: the rollouts' own")
    plan.add_argument("--chat-template", metavar="FILE", help="instead of the model's own")
    plan.add_argument(
        "--strategy",
        action="append",
        dest="strategies",
        metavar="FILE_OR_PRESET",
        help="may be repeated; `none` is none (default: that, and the presets with a trigger)",
    )
    plan.add_argument("--window", type=_positive, metavar="TOKENS", help="default: the model's")
    plan.add_argument(
        "--max-tokens", type=_positive, help="of a reply; default: the rollout's, or none"
    )
    plan.add_argument("--summary-tokens", type=_positive, default=500, help="default: %(default)s")
    plan.add_argument("--limit", type=_positive, default=20, help="episodes (default: %(default)s)")


def _add_verify(verify: argparse.ArgumentParser) -> None:
    verify.add_argument("rollout_ids", nargs="*", metavar="ROLLOUT", help="default: all finished")
    _add_service_options(verify, "check")
    verify.add_argument("--limit", type=_positive, help="rollouts (default: all)")
    scorer = verify.add_mutually_exclusive_group()
    scorer.add_argument("--engine", metavar="URL", help="recompute logprobs on this vLLM server")
    scorer.add_argument("--model", metavar="NAME_OR_DIR", help="recompute them in this process")
    verify.add_argument("--weight-version", help="recompute only what this version sampled")
    verify.add_argument(
        "--tolerance", type=float, default=1e-3, help="of any one logprob (default: %(default)s)"
    )
    verify.add_argument(
        "--mean-tolerance", type=float, default=math.inf, help="of a trace's mean (default: none)"
    )


def _add_export(export: argparse.ArgumentParser) -> None:
    export.add_argument("file", metavar="FILE", help="ending in .parquet or .jsonl")
    export.add_argument("rollout_ids", nargs="*", metavar="ROLLOUT", help="default: all finished")
    _add_service_options(export, "export")
    export.add_argument("--limit", type=_positive, help="rollouts (default: all)")
    export.add_argument("--cursor", help="go on after an earlier export, which printed this")
    export.add_argument(
        "--skip-deleted", action="store_true", help="pass over what was pruned after the cursor"
    )
    export.add_argument("--overwrite", action="store_true", help="replace FILE if it exists")


def _add_prune(prune: argparse.ArgumentParser) -> None:
    prune.add_argument("rollout_ids", nargs="*", metavar="ROLLOUT", help="only these")
    _add_service_options(prune, "delete from")
    prune.add_argument("--older-than", metavar="AGE", help="since finishing, such as 12h or 7d")
    prune.add_argument("--yes", action="store_true", help="delete (default: show what would go)")


def _add_service_options(parser: argparse.ArgumentParser, verb: str) -> None:
    access = "COMPACTION_TOKEN and COMPACTION_TLS apply"
    parser.add_argument("--address", default=ADDRESS, help=f"default: %(default)s; {access}")
    parser.add_argument("--run", type=_name, help=f"{verb} only this run")


def _name(text: str) -> str:
    if not text:  # An unset shell variable would otherwise mean every run.
        raise argparse.ArgumentTypeError("it is empty")
    return text


def _positive(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 2**31):
        raise argparse.ArgumentTypeError("it must be a whole number from 1 to 2**31 - 1")
    return int(text)


def _add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", metavar="NAME_OR_DIR", help="a Hugging Face name, or a folder")
    parser.add_argument(
        "--engine",
        action="append",
        dest="engines",
        metavar="URL",
        help="a vLLM server; sglang+URL, trtllm+URL or dynamo+URL; or `vllm` to start one. "
        "May be repeated (default: run in-process)",
    )
    parser.add_argument("--chat-template", metavar="FILE", help="instead of the model's own")
    parser.add_argument("--chat-template-kwargs", metavar="JSON", help="default template options")
    parser.add_argument("--config", metavar="FILE", help="YAML settings; flags win over it")
