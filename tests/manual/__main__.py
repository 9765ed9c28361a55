"""Writes the manual's generated pages; or, with --check, fails if any is out of date."""

import argparse

from tests.manual import api_page, cli_page, errors_page
from tests.manual.markdown import ROOT

PAGES = {"api.md": api_page, "cli.md": cli_page, "errors.md": errors_page}


def refresh(folder, *, check):
    """Returns the names of the pages that were out of date."""
    stale = []
    for name, writer in PAGES.items():
        path, text = folder / name, writer.render()
        if not path.exists() or path.read_text() != text:
            stale.append(name)
            if not check:
                path.write_text(text)
    return stale


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="change nothing")
    check = parser.parse_args().check
    if (stale := refresh(ROOT / "docs/reference", check=check)) and check:
        raise SystemExit(f"docs/reference has a stale {' and '.join(stale)}; run `make reference`")
