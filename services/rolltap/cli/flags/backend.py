"""The flags that choose a worker's backend."""

import json
from typing import Annotated, Any, Literal

import typer

from rolltap.serving.process.startup import StartupError

BackendName = Annotated[
    Literal["torch", "vllm", "sglang"],
    typer.Option(help="What runs the model. vllm and sglang need the extra of that name."),
]
BackendOptions = Annotated[
    list[str] | None,
    typer.Option(
        metavar="KEY=VALUE",
        help="An argument of vLLM or SGLang, such as tensor_parallel_size=2. VALUE is JSON, or else text. Repeatable.",
    ),
]
MaxAdapters = Annotated[
    int | None,
    typer.Option(min=0, max=256, help="The most LoRA adapters. By default 64, and none on vllm and sglang."),
]
MaxAdapterRank = Annotated[
    int | None, typer.Option(min=1, help="An adapter's highest rank. By default 512, and 64 on vllm and sglang.")
]


def parse_backend_options(pairs: list[str] | None) -> dict[str, Any]:
    """A key may also be spelled as the engine's own flag, such as --tensor-parallel-size."""
    options: dict[str, Any] = {}
    for pair in pairs or ():
        name, equals, text = pair.partition("=")
        if not (equals and (key := name.lstrip("-").replace("-", "_")).isidentifier()):
            raise StartupError(f"--backend-option takes KEY=VALUE, such as tensor_parallel_size=2, not {pair!r}")
        if key in options:
            raise StartupError(f"--backend-option {key} is given twice")
        options[key] = _value(key, text)
    return options


def ranks(options: dict[str, Any]) -> int:
    """How many devices the options split a model over. The engine refuses a value that is not a count."""
    sizes = (options.get(name) for name in ("tensor_parallel_size", "tp_size"))
    return next((size for size in sizes if isinstance(size, int) and size > 0), 1)


def _value(key: str, text: str) -> Any:
    if text in ("True", "False", "None"):  # as text, "False" would switch an option on
        return {"True": True, "False": False, "None": None}[text]
    try:
        return json.loads(text)
    except json.JSONDecodeError as failure:
        if text.lstrip().startswith(("{", "[")):
            raise StartupError(f"--backend-option {key} is not valid JSON: {failure}") from None
        return text
