"""The parts of `fit`: a plan for each kind of model, and where starting weights come from."""
