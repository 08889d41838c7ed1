"""The tables. Each cell is a median over the rounds, with the lowest and the highest."""

from dataclasses import dataclass, field
from statistics import mean, median

import numpy as np

from benchmarks.measure import figure, ratios, spread, table

NAMES = {
    "grpc": "compaction, gRPC",
    "openai": "compaction, OpenAI",
    "anthropic": "compaction, Anthropic",
    "renderers": "renderers",
    "bare": "renderers, with the OpenAI SDK replaced",
    "molt": "molt",
    "rllm": "rllm-model-gateway",
}
_SDK, _BOTH = "compaction, the async SDK", "compaction, gRPC and the SDK together"
_OURS, _LIBRARIES, _SERVERS = list(NAMES.values())[:3], ["renderers", "bare"], ["molt", "rllm"]
# Each figure is the mean of the seven turns around that length.
_POINTS = {"4k": slice(2, 9), "32k": slice(36, 43), "128k": slice(154, 161), "episode": slice(0)}
_COUNTED = """
What is counted. compaction: the server, which validates, parses and syncs every call to disk.
renderers: the worker that uses the library; it has no server and stores nothing. molt: the server,
which keeps tokens in memory and does not parse replies. rllm-model-gateway: the proxy, which keeps
calls in memory and leaves the template, the tokenizer and parsing to the engine. The engine is not
counted, and neither is an agent's HTTP client. Every prompt and trace had the right tokens."""


@dataclass
class Played:
    """One system's part in some episodes that ran at once."""

    episodes: int
    turns: list = field(default_factory=list)
    engine_seconds: list = field(default_factory=list)
    sent: int | None = None

    def cpu(self):
        return np.array([turn.cpu for turn in self.turns]) / self.episodes

    def agent_cpu(self):
        return np.array([turn.agent_cpu for turn in self.turns]) / self.episodes

    def added(self):
        """In ms, for one episode alone."""
        return 1000 * (np.array([turn.seconds[0] for turn in self.turns]) - self.engine_seconds)


def show(together, alone):
    costs = {NAMES[key]: [one[key].cpu() for one in together] for key in together[0]}
    if "grpc" in together[0]:
        costs[_SDK] = [one["grpc"].agent_cpu() for one in together]
        costs[_BOTH] = np.add(costs[NAMES["grpc"]], costs[_SDK])
    turns = len(next(iter(costs.values()))[0])
    points = {label: at for label, at in _POINTS.items() if at.stop <= turns}
    points["episode"] = slice(turns)
    cpu = {
        name: {label: [mean(one[at]) for one in rounds] for label, at in points.items()}
        for name, rounds in costs.items()
    }
    _show_cpu(cpu, list(points))
    _show_ratios(cpu, list(points))
    _show_latency(alone)
    print(_COUNTED)


def _show_cpu(cpu, points):
    grows = "128k" in points
    rows = [
        [name, *map(spread, at.values()), *([ratios(at["128k"], at["4k"])] if grows else [])]
        for name, at in cpu.items()
    ]
    headings = ["system", *points, *["128k / 4k"] * grows]
    table("CPU for each call, ms: four episodes at once", headings, rows)


def _show_ratios(cpu, points):
    pairs = [(p, ours) for ours in (_OURS[0], _BOTH) for p in _LIBRARIES]
    pairs += [(peer, ours) for ours in _OURS for peer in _SERVERS]
    rows = [
        [ours, NAMES[peer], *(ratios(cpu[NAMES[peer]][at], cpu[ours][at]) for at in points)]
        for peer, ours in pairs
        if ours in cpu and NAMES[peer] in cpu
    ]
    if rows:
        table("A peer's CPU over ours", ["ours", "peer", *points], rows)


def _show_latency(alone):
    rows, first = [], next(iter(alone[0]))
    medians = {key: [median(one[key].added()) for one in alone] for key in alone[0]}
    for key, played in alone[0].items():
        tails = [np.percentile(one[key].added(), 99) for one in alone]
        cpu = [mean(one[key].cpu()) for one in alone]
        sent = figure(played.sent / 1e6) if played.sent else "-"
        over = ratios(medians[key], medians[first])
        rows.append([NAMES[key], spread(medians[key]), spread(tails), over, spread(cpu), sent])
    headings = ["system", "median", "99th percentile", "median / the first row's", "CPU"]
    title = "One episode alone, ms: a call's time at the agent, less the engine's own"
    table(title, [*headings, "to the trainer, MB"], rows)
