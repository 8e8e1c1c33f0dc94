"""The site's pages as `make site` builds them, served under a sub-path."""

import re
import shutil
import urllib.parse
import zipfile
from html.parser import HTMLParser

import pytest

from labkit import labs
from labkit.classroom import build
from tests.support import ROOT, command
from tests.support.browsers import browsing

slow = pytest.mark.slow


class Links(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.ids, self.targets = {"", "top"}, []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        found = dict(attributes)
        self.ids.add(found.get("id"))
        self.targets += [(tag, found[name]) for name in ("href", "src") if found.get(name)]


@slow
def test_every_link_leads_somewhere_and_only_links_leave_the_site(site):
    pages = {path: Links(path.read_text()) for path in site.rglob("*.html")}
    assert len(pages) > len(labs.everything()) + len(list((ROOT / "docs").glob("*.md")))
    for path, links in pages.items():
        for tag, target in links.targets:
            url = urllib.parse.urlsplit(target)
            if url.scheme:
                assert tag == "a", (path, target)
                continue
            file = (path.parent / url.path).resolve() if url.path else path
            assert file.is_file() and file.is_relative_to(site.resolve()), (path, target)
            is_a_plan = file.name == "planner.html" and "=" in url.fragment
            assert is_a_plan or not url.fragment or url.fragment in pages[file].ids, (path, target)


@slow
@pytest.mark.parametrize("lab", labs.everything())
def test_a_labs_page_and_download_have_no_answers(lab, site):
    found = labs.find(lab)
    student = found.notebook.read_bytes()
    assert (site / "notebooks" / f"{found.name}.ipynb").read_bytes() == student

    shown = re.sub(r"<[^>]*>|&\w+;|&#\w+;|\W", "", (site / "labs" / f"{found.name}.html").read_text())
    given = re.sub(r"\W", "", "".join(cell.source for cell in build.without_answers(build.solved(found)).cells))
    answers = re.findall(r"### BEGIN SOLUTION\n(.*?)### END SOLUTION", found.source.read_text(), re.S)
    lines = [re.sub(r"\W", "", line) for answer in answers for line in answer.splitlines()]
    # Lab 05 prints a config on purpose, to show the keys.
    secrets = [line for line in lines if len(line) > 30 and line not in given and not line.startswith("fsdp_")]
    assert secrets and [line for line in secrets if line in shown] == []
    assert re.sub(r"\W", "", found.source.read_text().splitlines()[4]) in shown  # so the page can be searched this way


@slow
def test_the_planners_archive_holds_no_check(site):
    names = zipfile.ZipFile(site / "_static" / "labkit.zip").namelist()
    assert "labkit/planner/step.py" in names and not any("checks" in name for name in names)


@slow
def test_a_folder_of_something_else_is_not_replaced(site, tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    assert "choose another folder" in command("make", "site", f"SITE={tmp_path}", cwd=ROOT, ok=False).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]


@slow
def test_every_page_shows_its_formulas_and_fits_a_phone(site):
    with browsing(site, viewport={"width": 375, "height": 740}, color_scheme="dark") as (tab, address):
        for path in [site / "index.html", *sorted(site.glob("[dl]*/*.html"))]:
            tab.goto(f"{address}/{path.relative_to(site)}")
            if formulas := tab.locator(".math").count():
                tab.evaluate("MathJax.startup.promise")
                assert tab.locator(".math mjx-container").count() == formulas, path
                assert tab.locator("[data-mjx-error], mjx-container [fill=red]").count() == 0, path
            assert tab.evaluate("document.documentElement.scrollWidth") <= 375, path
            prose = tab.evaluate(
                "() => { const a = document.querySelector('article').cloneNode(true);"
                "a.querySelectorAll('pre, code, .math').forEach(e => e.remove()); return a.textContent }"
            )
            assert not re.search(r"\$|\*\*|\| ---", prose), path  # Markdown that was not understood


@slow
def test_one_can_search_turn_the_pages_and_download(site):
    from playwright.sync_api import expect

    with browsing(site, viewport={"width": 1400, "height": 900}) as (tab, address):
        tab.goto(f"{address}/")
        expect(tab.locator("a.card")).to_have_count(len(labs.everything()))
        tab.get_by_placeholder("Search").fill("zigzag")
        tab.keyboard.press("Enter")
        tab.locator("#search-results").get_by_role("link", name="Context parallel").first.click()
        tab.locator("a.next-page").click()
        expect(tab.locator("article h1")).to_contain_text("Capstone")
        tab.locator("a.prev-page").click()
        with tab.expect_download() as download:
            tab.get_by_role("link", name="download the notebook").click()
        assert download.value.path().read_bytes() == labs.find("15").notebook.read_bytes()


SEARCH = "words => Search._performSearch(...Search._parseQuery(words)).at(-1)?.[0]"  # the best result is the last


@slow
def test_a_search_for_a_lab_or_for_a_term_finds_that_lab_first(site):
    from playwright.sync_api import expect

    rows = re.findall(r"^\| (.+?)(?: \(\w+\))? \| .+ \| (\d\d) \|$", (ROOT / "docs/glossary.md").read_text(), re.M)
    wanted = dict(rows) | {"Lab 3": "03", "lab 1": "01", "tensor parallel": "13", "OOM": "03"}
    wanted |= {f"lab {number}": number for number in labs.everything()}
    with browsing(site) as (tab, address):
        for words, title in [("lab 13", "Tensor parallel"), ("ring attention", "Context parallel")]:
            tab.goto(f"{address}/search.html?q={words}")
            expect(tab.locator("#search-results li a").first).to_contain_text(title)
        # Sphinx shows the text at each entry, and fails where there is none.
        assert not any(re.search(r'id="index-\d+"></', path.read_text()) for path in site.glob("labs/*.html"))
        found = {words: tab.evaluate(SEARCH, words) for words in wanted}
    assert found == {words: f"labs/{labs.find(number).name}" for words, number in wanted.items()}


@slow
def test_only_a_formula_that_is_cut_off_has_a_shadow(site, tmp_path):
    import matplotlib.image

    def shadows(formula):
        formula.screenshot(path=tmp_path / "formula.png")
        top_row = matplotlib.image.imread(tmp_path / "formula.png")[2]
        return [bool(top_row[column, :3].min() < 0.9) for column in (2, -3)]

    with browsing(site, viewport={"width": 375, "height": 740}) as (tab, address):
        tab.goto(f"{address}/labs/{labs.find('preference_tuning').name}.html")
        tab.evaluate("MathJax.startup.promise")
        by_width = sorted(tab.locator("article div.math:visible").all(), key=lambda f: f.evaluate("e => e.scrollWidth"))
        assert shadows(by_width[0]) == [False, False] and shadows(by_width[-1]) == [False, True]
        by_width[-1].evaluate("e => { e.scrollLeft = e.scrollWidth }")
        assert shadows(by_width[-1]) == [True, False]


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_the_workflows_pass_actionlint():
    command("actionlint", *(ROOT / ".github/workflows").glob("*.yml"))
