"""A hook for mkdocs that gives the site the repository's layout.

A relative link then leads to the same file on the site as in the repository, also outside docs/.
"""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
PUBLISHED = (
    *("README.md", "CHANGELOG.md", "LICENSE"),
    *("docs/**/*.md", "docs/*.png", "docs/*.py", "docs/*.json"),
    *("examples/*.py", "examples/plugin_template/*.py", "benchmarks/*.py", "benchmarks/*.json"),
)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Replaces the files that mkdocs found in docs/, and keeps the theme's."""
    of_theme = [file for file in files if file.src_dir != config.docs_dir]
    paths = sorted(path.relative_to(ROOT) for pattern in PUBLISHED for path in ROOT.glob(pattern))
    ours = [File(str(path), str(ROOT), config.site_dir, use_directory_urls=False) for path in paths]
    return Files([*ours, *of_theme])
