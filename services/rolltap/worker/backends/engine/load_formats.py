"""The formats in which an engine may load its model. The others can hold pickles, which run code."""

from rolltap.serving.process.startup import StartupError

_SAFE_FORMATS = ("safetensors", "fastsafetensors")


def check_load_format(name: object) -> None:
    if name not in _SAFE_FORMATS:
        raise StartupError(f"--backend-option load_format must be {' or '.join(_SAFE_FORMATS)}")
