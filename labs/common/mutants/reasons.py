"""Reasons that several labs give in RIGHT_MUTANTS."""

ONLY_ON_A_GPU = "It does the same on a CPU. It could fail only on a GPU, which no check has."
ONLY_PRINTED = "It changes only what is printed, which the brief leaves open."
CLEAN_EXIT = "It changes only how the process ends, after the result is saved."
ONLY_ON_A_MAC = "It matters only on a Mac."
NO_GRADIENT_NEEDED = "No gradient passes through this value, so detaching it changes no result."
