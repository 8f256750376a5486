"""MkDocs hooks that let a page link to a file of the checkout that lies outside docs/.

A link such as `[water](../examples/water.py)` works when the page is read in the repository, but the site holds only
what is in docs/. So each file that is linked in this way is added to the site under source/, and the link is pointed
there. A link to a file that does not exist is left alone, and MkDocs reports it.
"""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

CHECKOUT = Path(__file__).parents[1]

_OUTWARD_LINK = re.compile(r"\]\(\.\./([^)#]+)\)")  # the group is the path from the checkout's root
_FENCE = "`" * 6  # longer than any fence inside a file
_LANGUAGES = {".py": "python", ".sh": "bash", ".toml": "toml", ".yml": "yaml"}


def _is_download(name: str) -> bool:
    """Notebooks are offered as they are. Every other file is shown as a page of code."""
    return name.endswith(".ipynb")


def _place_in_site(name: str) -> str:
    if _is_download(name):
        return f"source/{name}"
    return f"source/{name}.md"


def _content_in_site(name: str) -> str:
    path = CHECKOUT / name
    text = path.read_text(encoding="utf-8")
    if _is_download(name):
        return text
    language = _LANGUAGES.get(path.suffix, "text")
    return f"# `{name}`\n\n{_FENCE}{language}\n{text}\n{_FENCE}\n"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add to the site every file of the checkout that a page links to."""
    linked: set[str] = set()
    for page in files.documentation_pages():
        linked.update(_OUTWARD_LINK.findall(page.content_string))
    for name in sorted(linked):
        if (CHECKOUT / name).is_file():
            content = _content_in_site(name)
            added = File.generated(config, _place_in_site(name), content=content, inclusion=InclusionLevel.NOT_IN_NAV)
            files.append(added)
    return files


def _pointed_into_site(link: re.Match[str]) -> str:
    name = link[1]
    if (CHECKOUT / name).is_file():
        return f"]({_place_in_site(name)})"
    return link[0]


def on_page_markdown(markdown: str, **_: object) -> str:
    """Point a page's links at the files that `on_files` has added."""
    return _OUTWARD_LINK.sub(_pointed_into_site, markdown)
