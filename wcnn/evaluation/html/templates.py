"""Rendering of the Jinja templates. A page embeds its styles, scripts and data, and loads nothing else."""

import base64
import hashlib
from importlib import resources
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs


def _read_asset(name: str) -> str:
    return (resources.files("wcnn.evaluation.html") / "assets" / name).read_text(encoding="utf-8")


def _hash_script(script: str) -> str:
    """Return the Content Security Policy source that allows `script`."""
    digest = hashlib.sha256(script.encode()).digest()
    return f"'sha256-{base64.b64encode(digest).decode()}'"


def render_page(name: str, **context: Any) -> str:
    """Render assets/NAME.html with assets/NAME.js. `context` is escaped, and no other script may run."""
    scripts = [get_plotlyjs(), *map(_read_asset, ["recordings.js", "charts.js", f"{name}.js"])]
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_read_asset), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["format_count"] = lambda count, noun: f"{count:,} {noun}{'' if count == 1 else 's'}"
    template = environment.get_template(f"{name}.html")
    return template.render(context, scripts=scripts, script_hashes=" ".join(map(_hash_script, scripts)))
