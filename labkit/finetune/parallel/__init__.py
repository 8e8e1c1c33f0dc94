"""The parts that spread a model over ranks. `labkit.parallel` names those that the labs use."""
