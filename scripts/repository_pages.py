"""An MkDocs hook that publishes the files outside `docs/` to which the manual links.

Links in the Markdown are relative to the repository, so that they work without the site. This hook
adds a page for each path in `_PAGE_URIS`, and rewrites each link to the page of its target.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

_REPOSITORY = Path(__file__).parent.parent
# Maps a file's path in the repository to the URI of the page that is generated from it.
_PAGE_URIS = {
    "README.md": "index.md",
    "CHANGELOG.md": "changelog.md",
    "CONTRIBUTING.md": "contributing.md",
    "examples/compose.yaml": "examples/compose.md",
    "examples/go/audit.go": "examples/go.md",
    "examples/kubernetes/runner.yaml": "examples/kubernetes-runner.md",
    "examples/kubernetes/server.yaml": "examples/kubernetes-server.md",
    "examples/language.py": "examples/language.md",
    "examples/node/audit.js": "examples/node.md",
    "examples/node/monitor.js": "examples/node-monitor.md",
    "examples/photos.py": "examples/photos.md",
    "examples/text.py": "examples/text.md",
}
_SOURCE_PATHS = {uri: path for path, uri in _PAGE_URIS.items()}
_LINK_TARGETS = _PAGE_URIS | {"protos/mefa/v1": "reference/grpc.md"}
# Matches the path of a relative link or of an HTML image, without any anchor.
_RELATIVE_PATH = re.compile(r'(?:(?<=\]\()|(?<=<img src="))(?![a-z]+:)[^\s)"#]+')


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add a page for each path in `_PAGE_URIS`. A source file becomes one code block."""
    for path, uri in _PAGE_URIS.items():
        source = _REPOSITORY / path
        content = source.read_text(encoding="utf-8")
        if source.suffix != ".md":
            content = f"# {path}\n\n```{source.suffix.removeprefix('.')}\n{content}```\n"
        files.append(File.generated(config, uri, content=content))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """Rewrite the links of `page` from paths in the repository to paths in the site.

    A link to any other path outside `docs/` is left unchanged, so that MkDocs reports it.
    """
    page_uri = page.file.src_uri
    source_path = _SOURCE_PATHS.get(page_uri, f"docs/{page_uri}")
    if not source_path.endswith(".md"):
        return markdown

    def rewrite_path(match: re.Match[str]) -> str:
        target = posixpath.normpath(posixpath.join(posixpath.dirname(source_path), match[0]))
        if target in _LINK_TARGETS:
            target_uri = _LINK_TARGETS[target]
        elif target.startswith("docs/"):
            target_uri = target.removeprefix("docs/")
        else:
            return match[0]
        return posixpath.relpath(target_uri, posixpath.dirname(page_uri) or ".")

    return _RELATIVE_PATH.sub(rewrite_path, markdown)
