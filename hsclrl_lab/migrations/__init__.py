"""Everything that exists only so that a stored run of an earlier format opens."""
