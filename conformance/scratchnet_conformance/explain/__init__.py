"""From a failure to its conventions, its smallest example and its cause."""
