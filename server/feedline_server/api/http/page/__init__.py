"""The status page: one document, with its style and script inside, that may load nothing from anywhere else."""

import base64
import hashlib
import html
from functools import cache
from importlib.resources import files
from string import Template


@cache
def _part(name: str) -> str:
    return files(__name__).joinpath(name).read_text("utf-8")


def _source(name: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(_part(name).encode()).digest()).decode()}'"


@cache
def content_security_policy() -> str:
    """Only this script and this style run, and the script cannot turn text into markup even by mistake."""
    return (
        f"default-src 'none'; script-src {_source('script.js')}; style-src {_source('style.css')}; img-src data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    )


def document(summary: str) -> str:
    """`summary` is for a reader that runs no scripts."""
    parts = {"style": _part("style.css"), "script": _part("script.js"), "summary": html.escape(summary, quote=False)}
    return Template(_part("index.html")).substitute(parts)
