"""Follows a page from top to bottom on a real server, as a user would.

Every fenced block is run, and in a shell block every command. What is named in `not_run` is only
parsed. A language or a program that the reader does not know fails.
"""

import ast
import io
import re
import shutil
import subprocess
import tomllib
from contextlib import redirect_stdout
from pathlib import Path

import yaml

from compaction.cli.config import load_config
from compaction.cli.main import main, parser
from compaction.embedded import serving_in_thread
from compaction.service.startup import check_config
from compaction.settings import to_config
from tests.support.docs import ADDRESS, fences
from tests.support.models import ROOT

# With nothing on its PATH, bash does all its quoting and expanding, and only reports each command.
REPORT = r"""set -eu; exec 3>&1; PATH=/nowhere
command_not_found_handle() { printf '%s\037' "$@" >&3; printf '\0' >&3; }
"""


class Reader:
    def __init__(self, page, stack, not_run):
        self.page, self.stack, self.not_run = page, stack, not_run
        self.names, self.printed = {"client": stack.client}, ""
        # What stands in for a host that the page names. Any other leads to the test's own servers.
        self.hosts = {}
        self.programs = {"compaction": self._compaction, "make": _make}
        self.languages = {
            "python": self._python,
            "sh": self._shell,
            "bash": self._shell,
            "console": self._console,
            "yaml": self._yaml,
            "toml": lambda text: self._only_parsed(text, tomllib.loads),
            "diff": lambda text: self._only_parsed(text, _added_lines),
            "text": lambda text: None,  # A diagram, or a sample of output.
        }

    def follow(self, **names):
        """With `names` defined. Gives all names that the page's Python leaves."""
        self.names |= names
        self._unused = set(self.not_run)
        with redirect_stdout(io.StringIO()) as self._output:
            for language, text in fences(self.page):
                self.languages[language](self._local(text))
        self.printed = self._output.getvalue()
        assert not self._unused, "the page no longer has these"
        return self.names

    def _local(self, text):
        address, url = self.stack.address, self.stack.engine.url
        for pattern, own in {
            r"http://[\w.-]+:\d+|(?<=--engine )URL": url,
            rf"{ADDRESS}|[\w.]+\.example:\d+": address,
            r"(?<=Client\()(?=\))": repr(address),
            r"Qwen/[\w.-]+|NAME_OR_DIR": str(self.stack.model.folder),
            r"follow=True": "follow=False",
            r"\.venv/bin/": "",
        }.items():
            text = re.sub(pattern, lambda found, own=own: self.hosts.get(found[0], own), text)
        return text

    def _runs(self, text):
        listed = {part for part in self.not_run if part in text}
        self._unused -= listed
        return not listed

    def _only_parsed(self, text, parse):
        parse(text)
        assert not self._runs(text), f"Nothing runs this. Say why, in NOT_RUN: {text}"

    def _python(self, code):
        if self._runs(code):
            exec(compile(code, self.page, "exec"), self.names)
        else:
            _check_imports(code)

    def _shell(self, script):
        reported = subprocess.check_output([shutil.which("bash"), "-c", REPORT + script], text=True)
        for command in reported.split("\0")[:-1]:
            program, *arguments = command.split("\037")[:-1]
            line = " ".join([program, *arguments])
            if program in self.programs:
                self.programs[program](arguments, self._runs(line))
            else:
                self._only_parsed(line, _check_paths)

    def _console(self, text):
        """A command, which may fail, and the start of what it prints."""
        line, _, shown = text.removeprefix("$ compaction ").partition("\n")
        before = self._output.tell()
        main(line.split())
        assert self._output.getvalue()[before:].startswith(shown)

    def _yaml(self, text):
        """A strategy, or a part of the server's config."""
        values = yaml.safe_load(text)
        if not isinstance(values, dict):
            return self._only_parsed(text, yaml.safe_load)
        values = {"strategy": values} if "steps" in values else values
        place = {"model": self.stack.model.folder, "engines": [self.stack.engine.url]}
        return _serve(to_config(place | values), self._runs(text))

    def _compaction(self, arguments, runs):
        parsed = parser().parse_args(arguments)
        if parsed.command == "serve":
            _serve(load_config(parsed), runs)
        elif runs:
            address = ["--address", self.stack.address] if "address" in parsed else []
            assert main([*arguments, *address]) == 0, arguments


def _serve(config, runs):
    check_config(config)
    config.port = 0
    if runs:
        with serving_in_thread(config):
            assert Path("compaction.db").exists()


def _make(targets, runs):
    assert not runs, "Tests cannot run make."
    assert {*targets} <= {*re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)}


def _check_paths(line):
    for path in re.findall(r"(?<= )(?:deploy|examples|tests)/\S+", line):
        assert (ROOT / path).exists() or line.startswith("uv run"), path  # That is NeMo-RL's.


def _check_imports(code):
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("compaction"):
            try:
                exec(ast.unparse(node), {})
            except ModuleNotFoundError as error:  # An adapter imports its trainer.
                if error.name.startswith("compaction"):
                    raise


def _added_lines(patch):
    _check_imports("\n".join(line[1:].strip() for line in patch.splitlines()))
