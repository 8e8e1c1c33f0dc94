"""What the pages say, and that a user's text stays text on them."""

import json
import re
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st

from labkit import labs
from labkit.classroom import reading
from labkit.classroom.grading import assembly, references, rendering, written
from tests.support.classroom import cell, untouched
from tests.support.term import work


def tags_in(page):
    found = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(page)
    return found


PIECES = ["$", "$$", "`", "<script>", "&lt;b&gt;", r"\text{", "}", r"\href{javascript:x}{", "![a](", "http://x/y)", '"']
PIECES += [r"\style{position:fixed}{", "[a](", "**", "x^2", "\n", r"\color{", "attachment:a)"]


@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join), st.booleans())
def test_a_users_text_gives_only_formulas_code_and_its_own_pictures(text, is_a_formula):
    for tag, attributes in tags_in(
        rendering.words(f"${text}$" if is_a_formula else text, {"a": "data:image/png;base64,AA"})
    ):
        assert tag in ("code", "img") or (tag.startswith("m") and tag not in ("meta", "marquee"))
        assert not attributes.keys() & {"href", "style"} and attributes.get("src", "data:").startswith("data:")


@pytest.mark.parametrize("text", ["2*3*4 is **24**", "from $2 to $3", "a_b_c and [x](y)", "# one\n- two"])
def test_ordinary_typing_is_shown_as_it_is(text):
    assert rendering.words(text) == text


@pytest.mark.parametrize("lab", labs.everything())
def test_the_formulas_of_every_question_and_model_answer_are_rendered(lab):
    for question in assembly.clean(lab).written:
        page = rendering.prose(question.text) + rendering.prose(references.answers(lab)[question.name])
        assert "\\" not in re.sub(r"<code>[^$].*?</code>", "", page, flags=re.S)


def test_pictures_that_are_pasted_under_the_same_name_are_both_shown():
    notebook, lab = untouched("01"), assembly.clean("01")
    answer = cell(notebook, lab.written[0].name)
    second = {"cell_type": "markdown"}
    notebook["cells"].insert(notebook["cells"].index(answer) + 1, second)
    for each, data in [(answer, "AAAA"), (second, ["BB\n", "BB"])]:
        each.update(source="See ![mine](attachment:image.png)", attachments={"image.png": {"image/png": data}})
    found = written.answers_in(reading.parse(json.dumps(notebook).encode(), "x"), lab.written, lab.hashes)[0]
    pictures = [attributes["src"] for _, attributes in tags_in(rendering.words(found.text, found.pictures))]
    assert pictures == ["data:image/png;base64,AAAA", "data:image/png;base64,BBBB"]


def test_a_feedback_page_opens_with_its_lines_and_shows_a_mistake_once(course):
    course.grade({"ana_LATE_1_1_a.ipynb": work(5, why="It is $x^2$.")})
    course.adjust("ana,1,,,14 March\nana,1,review_why,1")
    page = course.read("students/ana/*.html")
    text = " ".join(re.sub(r"<[^>]*>", " ", page.partition("<body>")[2]).split())
    assert re.match(r"ana: 6 of 12 in lab 01 .* first 4 of 4 Every case passes. second 1 of 6 ", text)
    assert text.count("Sum, not mean.") == 1 and "You have an extension: 14 March." in text and "<msup>" in page

    course.grade({"ana_1_2_a.ipynb": work(5, why="Other.")})
    assert "given to an earlier answer" in course.read("students/ana/*.html")
    assert "older than the answer" in course.read("questions/*.html")
