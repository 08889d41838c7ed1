"""Each peer's own environment, installed from PyPI on first use."""

from tests.support.environments import environment

_FAST = ["fastokens==0.3.5", "orjson>=3.10,<4", "uvloop==0.24.0", "aiohttp==3.14.5"]
_INSTALLS = {
    # It needs httpx, and does not say so.
    "renderers": [["renderers==0.1.12", "openai[aiohttp]==3.77.0", "httpx==0.29.0", *_FAST]],
    # Its chat server imports only these of its dependencies; vLLM alone would be gigabytes.
    "molt": [
        [
            *("torch==2.13.0", "transformers==5.18.0", "ray==2.59.0", "pillow", "numpy"),
            *("fastapi", "uvicorn", "httptools", *_FAST),
        ],
        ["--no-deps", "molt-rl==0.2.1"],
    ],
    "rllm": [["rllm-model-gateway==0.1.0", "httptools", "orjson>=3.10,<4", "uvloop==0.24.0"]],
}


def python_of(peer):
    return environment(f"peer-{peer}", *_INSTALLS[peer]) / "python"
