"""Decide which notebooks of a download count, if it holds several labs.

An LMS's download is of one assignment, but students hand in whole folders, or a lab that they had missed. An
instructor's own zip of late work can hold any labs.
"""

from __future__ import annotations

from collections import Counter

from labkit.classroom.grading.results import Result


def lab_of_download(results: list[Result]) -> str:
    """Return the lab that more than half of the students have handed in, or "" if no lab leads like that."""
    handed_in = {(result.submission.student, result.lab) for result in results if result.is_graded}
    counts = Counter(lab for _, lab in handed_in)
    leaders = [lab for lab, count in counts.items() if count == max(counts.values())]
    students = {student for student, _ in handed_in}
    return leaders[0] if len(leaders) == 1 and counts[leaders[0]] > len(students) / 2 else ""


def set_aside(new: list[Result], download: list[Result], term: list[Result]) -> None:
    """Mark each `new` notebook that does not belong in its download as not graded, and flag the doubtful ones."""
    main_lab = lab_of_download(download)
    graded = [result for result in download if result.is_graded]
    worked_on = {(result.submission.student, result.lab) for result in graded if result.is_attempted}
    earlier = {(result.submission.student, result.lab) for result in term if result.is_graded and result not in new}
    is_late_work = all(result.submission.owner.late for result in graded)
    has_several_labs = len({result.lab for result in graded}) > 1

    for result in new:
        if not result.is_graded or result.lab == main_lab or not has_several_labs:
            continue
        file = result.submission
        other_labs = {lab for student, lab in worked_on if student == file.student and lab != result.lab}
        new_labs = [lab for lab in other_labs if lab == main_lab or (file.student, lab) not in earlier]
        is_from_an_lms = bool(file.owner.lms_id)

        if other_labs and not result.is_attempted:
            _leave_out(result, main_lab, f"{file.path.name} is an untouched lab {result.lab}, and is left out.")
        elif is_from_an_lms and new_labs and (file.student, result.lab) in earlier:
            reason = f"{file.path.name} is lab {result.lab}, but came with another lab, so the earlier grade stands."
            _leave_out(result, main_lab or new_labs[0], reason)
        elif is_from_an_lms and main_lab and not is_late_work:
            reason = (
                f"{file.path.name} is lab {result.lab}, but was handed in for lab {main_lab}, so it is not counted."
            )
            _leave_out(result, main_lab, reason)
        elif (main_lab or other_labs) and not file.owner.late and any(lab == result.lab for _, lab in earlier):
            result.came_with_other_labs = True


def _leave_out(result: Result, meant_for: str, reason: str) -> None:
    result.status = "other lab"
    result.reason = reason
    result.meant_for = meant_for
    result.came_with_other_labs = True
    result.verdicts = []
    result.answers = []
