"""Set aside notebooks of other labs, which come along when a student hands in their whole folder."""

from __future__ import annotations

from collections import Counter

from labkit.classroom.grading.results import Result


def lab_of_download(results: list[Result]) -> str:
    """Return the lab that most students have handed in, or "" if there is a tie."""
    graded = [result for result in results if result.is_graded]
    counts = Counter(lab for _, lab in {(result.submission.student, result.lab) for result in graded})
    leaders = [lab for lab, count in counts.items() if count == max(counts.values())]
    return leaders[0] if len(leaders) == 1 else ""


def set_aside(new: list[Result], download: list[Result], term: list[Result]) -> None:
    """Mark a `new` notebook of another lab as not graded, if it is untouched or would replace an earlier grade."""
    main_lab = lab_of_download(download)
    has_work = {result.submission.student for result in download if result.is_graded and result.is_attempted}
    earlier = {(result.submission.student, result.lab) for result in term if result.is_graded and result not in new}
    for result in new:
        file = result.submission
        if not result.is_graded or result.lab == main_lab:
            continue
        if not result.is_attempted and file.student in has_work:
            reason = f"{file.path.name} is an untouched lab {result.lab}, and is left out."
        elif file.owner.lms_id and (file.student, result.lab) in earlier:  # an LMS's download is of one assignment
            reason = f"{file.path.name} is lab {result.lab}, but came with another lab, so the earlier grade stands."
        else:
            continue
        result.status = "other lab"
        result.reason = reason
        result.meant_for = main_lab
        result.verdicts = []
        result.answers = []
