"""Everything that is not in the paper: our additions, the two experiments, runs and plots."""
