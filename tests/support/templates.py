"""Real chat templates, read from the installed trl package."""

from importlib.metadata import distribution


def template_path(name):
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")
