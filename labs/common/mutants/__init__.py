"""Find the holes in the checks: `make mutants LABS=13`.

A mutant is our answer with one small change. If a mutant passes the check, then either the check has a hole, or the
mutant is another right answer. The lab's mistakes.py gives the reason for each right one, in RIGHT_MUTANTS.
"""
