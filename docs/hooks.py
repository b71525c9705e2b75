"""MkDocs hooks that let the same Markdown serve a code host and the site.

Pages link to the README, results and examples by their paths in the repository. MkDocs sees only docs/, so
these hooks add the linked files to the site and rewrite the links.
"""

import posixpath
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[1]
# The path in [text](path#anchor). URLs do not match, because of their colon.
LINK = re.compile(r"(?<=\]\()[\w./-]+(?=(?:#[\w.-]+)?\))")
COMMANDS_MARKER = "<!-- commands -->"


def site_path(target: Path) -> str:
    path = target.relative_to(ROOT).as_posix()
    return "index.md" if path == "README.md" else path.removeprefix("docs/")


def link_target(page: File, link: str) -> Path:
    return (Path(page.abs_src_path).parent / link).resolve()


def on_files(files: Files, config: MkDocsConfig) -> Files:
    files.append(File.generated(config, "index.md", abs_src_path=str(ROOT / "README.md")))
    for page in files.documentation_pages():
        for link in LINK.findall(page.content_string):
            target = link_target(page, link)
            path = site_path(target)
            if target.is_file() and path not in files.src_uris:
                unlisted = InclusionLevel.NOT_IN_NAV
                files.append(File.generated(config, path, abs_src_path=str(target), inclusion=unlisted))
    return files


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    def site_link(match: re.Match[str]) -> str:
        target = site_path(link_target(page.file, match[0]))
        return posixpath.relpath(target, posixpath.dirname(page.file.src_uri) or ".")

    markdown = LINK.sub(site_link, markdown)
    return markdown.replace(COMMANDS_MARKER, command_reference()) if COMMANDS_MARKER in markdown else markdown


def command_reference() -> str:
    """Every command's --help as Markdown, from the first subcommand on."""
    command = [sys.executable, "-m", "typer", "tilefuse.cli.app", "utils", "docs", "--name", "tilefuse"]
    text = subprocess.run(command, check=True, stdout=subprocess.PIPE, encoding="utf-8").stdout
    return text[text.index("\n## ") :]


class DoctestExamples(griffe.Extension):
    """Griffe renders doctests only under "Examples:". Under "Example:", `>>>` would become a block quote."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)
