import re
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


class LinksTest(unittest.TestCase):
    def test_each_link_of_the_manual_has_its_target(self):
        broken = []
        for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
            prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
            for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
                name, _, anchor = link.partition("#")
                target = page.parent / name if name else page
                if not target.exists() or (anchor and anchor not in anchors_of(target)):
                    broken.append(f"{page.name}: {link}")
        self.assertEqual(broken, [])
