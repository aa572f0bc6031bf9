"""An MkDocs hook that adds to the site each file outside `docs/` that a page links to.

Pages link to such files by relative paths, which work in the repository. On the site, each file
gets a page under `repository/`, and the links are rewritten to point there.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parents[1]
FOLDER = "repository/"
LINK = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")
DOWNLOADS = (".ipynb", ".png", ".svg")


def site_path(path: str) -> str:
    """Return where the site has the repository's file `path`."""
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return FOLDER + path + ("" if path.endswith((".md", *DOWNLOADS)) else ".md")


def rewrite_links(page: str) -> tuple[str, set[str]]:
    """Return the text of the Markdown file `page` for the site, and the files that it links to."""
    targets = set()

    def rewrite(link: re.Match[str]) -> str:
        target = posixpath.normpath(posixpath.join(posixpath.dirname(page), link[0]))
        if not (ROOT / target).is_file():
            return link[0]  # MkDocs reports it.
        targets.add(target)
        return posixpath.relpath(site_path(target), posixpath.dirname(site_path(page)) or ".")

    return LINK.sub(rewrite, (ROOT / page).read_text(encoding="utf-8")), targets


def on_files(files, config):
    waiting = {f"docs/{file.src_uri}" for file in files.documentation_pages()}
    added = set()
    while waiting:
        path = waiting.pop()
        added.add(path)
        if path.endswith(".md"):
            content, targets = rewrite_links(path)
            waiting |= {target for target in targets - added if not target.startswith("docs/")}
        elif path.endswith(DOWNLOADS):
            content = (ROOT / path).read_bytes()
        else:
            code = (ROOT / path).read_text(encoding="utf-8")
            header = f"---\nsearch: {{exclude: true}}\n---\n# `{path}`"
            content = f"{header}\n\n````{Path(path).suffix[1:]}\n{code}````\n"
        if file := files.get_file_from_path(site_path(path)):
            file.content_string = content
        else:
            unlisted = InclusionLevel.NOT_IN_NAV
            files.append(
                File.generated(config, site_path(path), content=content, inclusion=unlisted)
            )
