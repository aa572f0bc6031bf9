"""Makes docs/images/report.png from a report: python -m docs.screenshot path/to/report.html"""

import sys
from pathlib import Path

from tests.support.browser import chromium

if __name__ == "__main__":
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1400, "height": 1320})
        page.goto(Path(sys.argv[1]).absolute().as_uri())
        page.select_option("#step", "2")
        page.screenshot(path=Path(__file__).parent / "images/report.png")
