# These are programs for the tests to run, though some are named as tests are.
collect_ignore = ["programs"]
